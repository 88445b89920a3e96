// The memory that cuDNN's batch norm and RNNs ask for.
#include <algorithm>
#include <vector>

#include "tests/null_card/cudnn_handle.h"

namespace ebbtide::null_card {
namespace {

struct TensorSizes {
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  std::vector<int> sizes;
};

/// One layer in one direction is a pseudo-layer. Each has a matrix and a bias for each gate's input
/// and for its hidden state, and may have a projection.
struct Rnn {
  [[nodiscard]] int matrix_count() const { return 2 * gates + (output_size < hidden_size ? 1 : 0); }

  [[nodiscard]] std::array<int, 2> matrix_sizes(int pseudo_layer, int matrix) const {
    if (matrix == 2 * gates) return {output_size, hidden_size};
    if (matrix >= gates) return {hidden_size, output_size};
    return {hidden_size, pseudo_layer < directions ? input_size : directions * output_size};
  }

  /// In elements. All matrices come first, and then all biases.
  [[nodiscard]] std::size_t matrix_offset(int pseudo_layer, int matrix) const {
    std::size_t offset = 0;
    for (int earlier = 0; earlier < pseudo_layer * matrix_count() + matrix; ++earlier) {
      const auto [rows, columns] = matrix_sizes(earlier / matrix_count(), earlier % matrix_count());
      offset += static_cast<std::size_t>(rows) * columns;
    }
    return offset;
  }

  [[nodiscard]] std::size_t bias_offset(int pseudo_layer, int matrix) const {
    return matrix_offset(pseudo_layers, 0) +
           static_cast<std::size_t>(pseudo_layer * 2 * gates + matrix) * hidden_size;
  }

  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  int gates = 1;
  int directions = 1;
  int pseudo_layers = 1;
  int input_size = 0;
  int hidden_size = 0;
  int output_size = 0;
};

struct Sequences {
  std::size_t steps = 0;
};

cudnnStatus_t answer(std::size_t* bytes, std::size_t value) {
  *bytes = value;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) {
  create<TensorSizes>(tensor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  destroy<TensorSizes>(tensor);
  return CUDNN_STATUS_SUCCESS;
}

/// Only for what cudnnGetRNNWeightParams has described.
cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int /*room*/,
                                         cudnnDataType_t* type, int* rank, int* sizes,
                                         int* /*strides*/) {
  const auto& found = as<TensorSizes>(tensor);
  *type = found.type;
  *rank = std::ssize(found.sizes);
  std::ranges::copy(found.sizes, sizes);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnActivationDescriptor_t, std::size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnActivationDescriptor_t,
    std::size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
    cudnnTensorDescriptor_t, std::size_t* bytes) {
  return answer(bytes, 0);
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t /*handle*/, std::size_t* bytes) {
  // A generator for each thread that the card runs at once.
  constexpr std::size_t kGeneratorBytes = 24;
  return answer(
      bytes, kGeneratorBytes * settings().multiprocessors * settings().threads_per_multiprocessor);
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* rnn) {
  create<Rnn>(rnn);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnn) {
  destroy<Rnn>(rnn);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t,
                                       cudnnRNNMode_t cell, cudnnRNNBiasMode_t,
                                       cudnnDirectionMode_t direction, cudnnRNNInputMode_t,
                                       cudnnDataType_t type, cudnnDataType_t, cudnnMathType_t,
                                       int input_size, int hidden_size, int output_size, int layers,
                                       cudnnDropoutDescriptor_t, std::uint32_t) {
  const int gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
  const int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
  as<Rnn>(rnn) = {type,       gates,       directions, layers * directions,
                  input_size, hidden_size, output_size};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t /*handle*/, cudnnRNNDescriptor_t descriptor,
                                         std::size_t* bytes) {
  const auto& rnn = as<Rnn>(descriptor);
  return answer(bytes, rnn.bias_offset(rnn.pseudo_layers, 0) * element_bytes(rnn.type));
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t /*handle*/, cudnnRNNDescriptor_t descriptor,
                                      int pseudo_layer, std::size_t /*bytes*/, const void* weights,
                                      int matrix, cudnnTensorDescriptor_t matrix_sizes,
                                      void** matrix_start, cudnnTensorDescriptor_t bias_sizes,
                                      void** bias_start) {
  const auto& rnn = as<Rnn>(descriptor);
  const auto at = [&](std::size_t offset) {
    return &as<std::byte>(weights) + offset * element_bytes(rnn.type);
  };
  if (matrix_sizes != nullptr) {
    const auto [rows, columns] = rnn.matrix_sizes(pseudo_layer, matrix);
    as<TensorSizes>(matrix_sizes) = {rnn.type, {1, rows, columns}};
    *matrix_start = at(rnn.matrix_offset(pseudo_layer, matrix));
  }
  if (bias_sizes != nullptr) {
    as<TensorSizes>(bias_sizes) = {rnn.type, {1, rnn.hidden_size, 1}};
    *bias_start = at(rnn.bias_offset(pseudo_layer, matrix));
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateRNNDataDescriptor(cudnnRNNDataDescriptor_t* sequences) {
  create<Sequences>(sequences);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDataDescriptor(cudnnRNNDataDescriptor_t sequences) {
  destroy<Sequences>(sequences);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t sequences, cudnnDataType_t,
                                        cudnnRNNDataLayout_t, int longest, int batch, int,
                                        const int*, void*) {
  as<Sequences>(sequences).steps = static_cast<std::size_t>(longest) * batch;
  return CUDNN_STATUS_SUCCESS;
}

/// The workspace has one layer's gates. The reserve has those of all layers, with their states.
cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t /*handle*/, cudnnRNNDescriptor_t descriptor,
                                        cudnnForwardMode_t /*mode*/,
                                        cudnnRNNDataDescriptor_t sequences,
                                        std::size_t* workspace_bytes, std::size_t* reserve_bytes) {
  const auto& rnn = as<Rnn>(descriptor);
  const std::size_t state_bytes =
      as<Sequences>(sequences).steps * rnn.hidden_size * element_bytes(rnn.type);
  if (reserve_bytes != nullptr) *reserve_bytes = state_bytes * (rnn.gates + 2) * rnn.pseudo_layers;
  return answer(workspace_bytes, state_bytes * rnn.gates * rnn.directions);
}

}  // extern "C"

}  // namespace ebbtide::null_card
