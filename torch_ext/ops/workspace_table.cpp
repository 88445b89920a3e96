#include "torch_ext/ops/workspace_table.h"

#include <algorithm>
#include <array>
#include <utility>

#include "torch_ext/ops/name_list.h"

namespace ebbtide::torch_ext {
namespace {

// clang-format off
constexpr auto kNamesByWorkspaceClass = std::to_array<std::pair<WorkspaceClass, NameList>>({
  {WorkspaceClass::kBlas, {R"(
    _addmm_activation _cdist_forward _cholesky_solve_helper _euclidean_dist _foreach_mm _grouped_mm
    _int_mm _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd
    _native_multi_head_attention _scaled_grouped_mm _scaled_grouped_mm_v2 _scaled_mm _scaled_mm_v2
    _slow_conv2d_backward _slow_conv2d_forward _transformer_encoder_layer_fwd _trilinear addbmm
    addmm addmv affine_grid_generator baddbmm bmm cholesky cholesky_inverse cholesky_solve conv_tbc
    dot geqrf linalg_cholesky_ex linalg_householder_product linalg_inv_ex linalg_lstsq
    linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_pinv linalg_qr
    linalg_solve_triangular linear matmul mm mv ormqr slow_conv_dilated2d slow_conv_dilated3d
    slow_conv_transpose2d slow_conv_transpose3d triangular_solve vdot
  )"}},
  {WorkspaceClass::kConvolution, {R"(
    _convolution convolution convolution_backward cudnn_convolution cudnn_convolution_add_relu
    cudnn_convolution_relu cudnn_convolution_transpose
  )"}},
  {WorkspaceClass::kResampling, {R"(
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d
    _adaptive_avg_pool3d_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward
    _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward _upsample_nearest_exact1d
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d _upsample_nearest_exact3d_backward adaptive_max_pool2d
    adaptive_max_pool2d_backward adaptive_max_pool3d adaptive_max_pool3d_backward avg_pool2d
    avg_pool2d_backward avg_pool3d avg_pool3d_backward max_pool2d_with_indices
    max_pool2d_with_indices_backward max_pool3d_with_indices max_pool3d_with_indices_backward
    upsample_bicubic2d upsample_bicubic2d_backward upsample_bilinear2d upsample_bilinear2d_backward
    upsample_linear1d upsample_linear1d_backward upsample_nearest1d upsample_nearest1d_backward
    upsample_nearest2d upsample_nearest2d_backward upsample_nearest3d upsample_nearest3d_backward
    upsample_trilinear3d upsample_trilinear3d_backward
  )"}},
  {WorkspaceClass::kScatter, {" index_add index_copy scatter scatter_add scatter_reduce "}},
  {WorkspaceClass::kDropoutState, {" _cudnn_init_dropout_state "}},
  {WorkspaceClass::kRnn, {" _cudnn_rnn miopen_rnn "}},
  {WorkspaceClass::kRnnBackward, {" _cudnn_rnn_backward miopen_rnn_backward "}},
});
// clang-format on

}  // namespace

WorkspaceClass find_workspace_class(std::string_view name) {
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto* row = std::ranges::find_if(kNamesByWorkspaceClass,
                                         [&](const auto& each) { return each.second.has(name); });
  return row == kNamesByWorkspaceClass.end() ? WorkspaceClass::kUsual : row->first;
}

}  // namespace ebbtide::torch_ext
