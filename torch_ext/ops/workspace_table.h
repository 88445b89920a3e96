// Which of torch's ops take more memory on an accelerator than their shapes suggest.
#pragma once

#include <cstdint>
#include <string_view>

namespace ebbtide::torch_ext {

enum class WorkspaceClass : std::uint8_t {
  kUsual,
  /// It may call cuBLAS, whose workspace has one size whatever the shapes.
  kBlas,
  /// It may run on cuDNN, which picks an engine by the memory that it can get.
  kConvolution,
  /// It may copy its input and its output to another layout.
  kResampling,
  /// Under deterministic algorithms it sorts its indices, as 64-bit numbers.
  kScatter,
  /// cuDNN's generators for an RNN's dropout, whose number follows the card and no argument.
  kDropoutState,
  /// It allocates all that it needs before it advances its dropout state.
  kRnn,
  /// It changes its reserve, and only then allocates for the weights' gradients.
  kRnnBackward,
};

/// Takes an ATen op's name without "aten::". An in-place op has the class of its pure form.
WorkspaceClass find_workspace_class(std::string_view name);

}  // namespace ebbtide::torch_ext
