// cuDNN's graph interface, which torch uses for convolutions. Each has two engines. The first
// copies its tensors into a workspace unless they are channels-last, as real ones do. The second
// takes no workspace and twice the time, and torch falls back to it when the first one's is
// refused.
#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <vector>

#include "tests/null_card/cudnn_handle.h"
#include "tests/null_card/kernels.h"

namespace ebbtide::null_card {
namespace {

constexpr std::int64_t kEngineCount = 2;
constexpr double kFallbackSlowdown = 2;

/// It holds copies of the descriptors that it is given, as cuDNN's do.
struct Descriptor {
  [[nodiscard]] const Descriptor* find(cudnnBackendAttributeName_t name) const {
    const auto found = parts.find(name);
    return found == parts.end() || found->second.empty() ? nullptr : &found->second.front();
  }

  std::map<cudnnBackendAttributeName_t, std::vector<std::int64_t>> numbers;
  std::map<cudnnBackendAttributeName_t, std::vector<Descriptor>> parts;
};

std::int64_t element_count(const Descriptor& tensor) {
  const auto& sizes = tensor.numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS);
  return std::reduce(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
}

std::size_t element_bytes_of(const Descriptor& tensor) {
  return element_bytes(
      static_cast<cudnnDataType_t>(tensor.numbers.at(CUDNN_ATTR_TENSOR_DATA_TYPE).front()));
}

std::size_t bytes_of(const Descriptor& tensor) {
  return element_count(tensor) * element_bytes_of(tensor);
}

/// The tensors of a forward convolution, or their gradients.
struct Convolution {
  const Descriptor* input = nullptr;
  const Descriptor* weight = nullptr;
  const Descriptor* output = nullptr;
};

/// Empty for any other graph, such as attention's.
std::optional<Convolution> convolution_of(const Descriptor& engine) {
  constexpr std::array<std::array<cudnnBackendAttributeName_t, 3>, 3> kTensorNames{
      {{CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
       {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
       {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY}}};
  const Descriptor& op =
      *engine.find(CUDNN_ATTR_ENGINE_OPERATION_GRAPH)->find(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  for (const auto& [input, weight, output] : kTensorNames) {
    if (op.find(input) != nullptr) return {{op.find(input), op.find(weight), op.find(output)}};
  }
  return std::nullopt;
}

bool is_fallback(const Descriptor& engine) {
  return engine.numbers.at(CUDNN_ATTR_ENGINE_GLOBAL_INDEX).front() > 0;
}

std::int64_t workspace_bytes(const Descriptor& engine) {
  const std::optional<Convolution> tensors = convolution_of(engine);
  if (!tensors || is_fallback(engine)) return 0;
  const bool is_channels_last = tensors->input->numbers.at(CUDNN_ATTR_TENSOR_STRIDES)[1] == 1;
  return bytes_of(*tensors->weight) +
         (is_channels_last ? 0 : bytes_of(*tensors->input) + bytes_of(*tensors->output));
}

const Descriptor& engine_of_plan(const Descriptor& plan) {
  return *plan.find(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)->find(CUDNN_ATTR_ENGINECFG_ENGINE);
}

std::vector<Descriptor> engine_configurations(const Descriptor& heuristics) {
  std::vector<Descriptor> configurations(kEngineCount);
  for (std::int64_t index = 0; index < kEngineCount; ++index) {
    Descriptor& engine = configurations[index].parts[CUDNN_ATTR_ENGINECFG_ENGINE].emplace_back();
    engine.numbers[CUDNN_ATTR_ENGINE_GLOBAL_INDEX] = {index};
    engine.parts[CUDNN_ATTR_ENGINE_OPERATION_GRAPH] =
        heuristics.parts.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
  }
  return configurations;
}

std::vector<Descriptor> read_parts(const Descriptor& from, cudnnBackendAttributeName_t name) {
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) return engine_configurations(from);
  return from.parts.contains(name) ? from.parts.at(name) : std::vector<Descriptor>();
}

std::vector<std::int64_t> read_numbers(const Descriptor& from, cudnnBackendAttributeName_t name) {
  switch (name) {
    case CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT:
      return {kEngineCount};
    case CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE:
      return {workspace_bytes(*from.find(CUDNN_ATTR_ENGINECFG_ENGINE))};
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
      return {workspace_bytes(engine_of_plan(from))};
    default:
      return from.numbers.contains(name) ? from.numbers.at(name) : std::vector<std::int64_t>();
  }
}

/// The variant pack has each tensor's address, by its number.
Operand operand_of(const Descriptor& tensor, const Descriptor& pack) {
  const auto& ids = pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto id = std::ranges::find(ids, tensor.numbers.at(CUDNN_ATTR_TENSOR_UNIQUE_ID).front());
  const auto address = pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(id - ids.begin());
  return {std::bit_cast<const void*>(address), bytes_of(tensor)};
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  create<CudnnHandle>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  as<CudnnHandle>(handle).stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = as<CudnnHandle>(handle).stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t /*type*/,
                                           cudnnBackendDescriptor_t* descriptor) {
  create<Descriptor>(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  destroy<Descriptor>(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, std::int64_t count,
                                       const void* values) {
  auto& target = as<Descriptor>(descriptor);
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    target.parts[name].clear();
    for (const void* part : std::span(static_cast<const void* const*>(values), count)) {
      target.parts[name].push_back(as<Descriptor>(part));
    }
  } else if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR) {
    target.numbers[name].resize(count);
    std::memcpy(target.numbers[name].data(), values, count * sizeof(std::int64_t));
  } else if (type == CUDNN_TYPE_DATA_TYPE) {
    target.numbers[name] = {as<cudnnDataType_t>(values)};
  }
  return CUDNN_STATUS_SUCCESS;
}

/// An attribute that it does not keep has no elements. So engines have no notes and no knobs.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, std::int64_t room,
                                       std::int64_t* count, void* values) {
  std::int64_t found = 0;
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    const std::vector<Descriptor> parts = read_parts(as<Descriptor>(descriptor), name);
    found = std::ssize(parts);
    for (std::int64_t at = 0; at < std::min(found, room); ++at) {
      as<Descriptor>(static_cast<void**>(values)[at]) = parts[at];
    }
  } else if (type == CUDNN_TYPE_INT64) {
    const std::vector<std::int64_t> numbers = read_numbers(as<Descriptor>(descriptor), name);
    found = std::ssize(numbers);
    std::copy_n(numbers.begin(), std::min(found, room), static_cast<std::int64_t*>(values));
  } else if (name == CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED) {
    as<std::int32_t>(values) = 0;
    found = 1;
  }
  if (count != nullptr) *count = room == 0 ? found : std::min(found, room);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant_pack) {
  auto* const stream = as<CudnnHandle>(handle).stream;
  const Descriptor& engine = engine_of_plan(as<Descriptor>(plan));
  const std::optional<Convolution> tensors = convolution_of(engine);
  if (!tensors) {
    launch(stream);
    return CUDNN_STATUS_SUCCESS;
  }
  const auto& [input, weight, output] = *tensors;
  const auto& pack = as<Descriptor>(variant_pack);
  const std::int64_t terms =
      element_count(*weight) / weight->numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS).front();
  const double slowdown = is_fallback(engine) ? kFallbackSlowdown : 1;
  Call(0)->count(is_fallback(engine) ? "fallback_convolutions" : "convolutions");
  run_product(
      stream, slowdown * 2 * element_count(*output) * terms, element_bytes_of(*input) == 2,
      std::array{operand_of(*input, pack), operand_of(*weight, pack), operand_of(*output, pack)});
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"

}  // namespace ebbtide::null_card
