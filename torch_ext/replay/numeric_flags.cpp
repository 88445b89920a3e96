#include "torch_ext/replay/numeric_flags.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <limits>
#include <optional>

// Declared here because <ATen/autocast_mode.h> includes all of ATen.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
TORCH_API void set_autocast_dtype(at::DeviceType device_type, at::ScalarType dtype);
}  // namespace at::autocast

namespace ebbtide::torch_ext {
namespace {

using at::Context;
using at::Float32Backend;
using at::Float32Op;

struct Flag {
  int (*get)(c10::DeviceType);
  void (*set)(c10::DeviceType, int);
};

template <auto kGet, auto kSet>
constexpr Flag context_flag() {
  return {[](c10::DeviceType) { return static_cast<int>((at::globalContext().*kGet)()); },
          [](c10::DeviceType, int value) {
            Context& context = at::globalContext();
            (context.*kSet)(static_cast<decltype((context.*kGet)())>(value));
          }};
}

/// A precision that is not set reads as the one that it inherits. So setting it back first tries
/// unsetting it.
template <Float32Backend kBackend, Float32Op kOp>
constexpr Flag precision_flag() {
  return {[](c10::DeviceType) {
            return static_cast<int>(at::globalContext().float32Precision(kBackend, kOp));
          },
          [](c10::DeviceType, int value) {
            Context& context = at::globalContext();
            const auto wanted = static_cast<at::Float32Precision>(value);
            context.setFloat32Precision(kBackend, kOp, at::Float32Precision::NONE);
            if (context.float32Precision(kBackend, kOp) == wanted) return;
            const bool is_unset = wanted == at::Float32Precision::NONE;
            context.setFloat32Precision(kBackend, kOp,
                                        is_unset ? at::Float32Precision::IEEE : wanted);
          }};
}

template <auto kGet, auto kSet>
constexpr Flag cublas_reduction_flag() {
  using Option = at::CuBLASReductionOption;
  return {[](c10::DeviceType) { return static_cast<int>((at::globalContext().*kGet)()); },
          [](c10::DeviceType, int value) {
            const auto option = static_cast<Option>(value);
            (at::globalContext().*kSet)(option == Option::AllowReducedPrecisionWithSplitK,
                                        option != Option::DisallowReducedPrecisionDisallowSplitK);
          }};
}

/// For a setting that this release of torch does not have.
constexpr Flag kAbsentFlag{[](c10::DeviceType) { return 0; }, [](c10::DeviceType, int) {}};

template <typename Flags = Context>
constexpr Flag depthwise_kernel_flag() {
  if constexpr (requires { &Flags::cudnnDepthwiseKernel; }) {
    return context_flag<&Flags::cudnnDepthwiseKernel, &Flags::setCuDNNDepthwiseKernel>();
  }
  return kAbsentFlag;
}

template <typename Flags = Context>
constexpr Flag grouped_product_flag() {
  if constexpr (requires { &Flags::preferCublasltGroupedGemm; }) {
    return context_flag<&Flags::preferCublasltGroupedGemm, &Flags::setPreferCublasltGroupedGemm>();
  }
  return kAbsentFlag;
}

template <typename Flags = Context>
constexpr Flag precompiled_kernels_flag() {
  if constexpr (requires { &Flags::allowNativeAot; }) {
    return context_flag<&Flags::allowNativeAot, &Flags::setAllowNativeAot>();
  }
  return kAbsentFlag;
}

/// How many of the card's processors products leave alone, which decides how they split their sums.
constexpr Flag kCarveoutFlag{
    [](c10::DeviceType) { return at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(-1); },
    [](c10::DeviceType, int count) {
      at::globalContext()._setSMCarveout_EXPERIMENTAL(count < 0 ? std::nullopt
                                                                : std::optional(count));
    }};

bool flushes_denormals() {
  const volatile float smallest = std::numeric_limits<float>::denorm_min();
  return smallest == 0;
}

constexpr std::array kPointwiseFlags{
    Flag{[](c10::DeviceType) { return at::get_num_threads(); },
         [](c10::DeviceType, int count) { at::set_num_threads(count); }},
    Flag{[](c10::DeviceType) { return static_cast<int>(c10::get_default_dtype_as_scalartype()); },
         [](c10::DeviceType, int type) {
           c10::set_default_dtype(c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(type)));
         }},
    Flag{[](c10::DeviceType) { return static_cast<int>(flushes_denormals()); },
         [](c10::DeviceType, int on) { Context::setFlushDenormal(on != 0); }},
    context_flag<&Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn>(),
    Flag{[](c10::DeviceType) {
           return static_cast<int>(at::globalContext().deterministicAlgorithms()) +
                  2 * static_cast<int>(at::globalContext().deterministicAlgorithmsWarnOnly());
         },
         [](c10::DeviceType, int bits) {
           at::globalContext().setDeterministicAlgorithms((bits & 1) != 0, (bits & 2) != 0);
         }},
    Flag{[](c10::DeviceType device) {
           return static_cast<int>(at::autocast::get_autocast_dtype(device));
         },
         [](c10::DeviceType device, int type) {
           at::autocast::set_autocast_dtype(device, static_cast<c10::ScalarType>(type));
         }},
};

constexpr std::array kCpuFlags{
    context_flag<&Context::deterministicMkldnn, &Context::setDeterministicMkldnn>(),
    context_flag<&Context::userEnabledNNPACK, &Context::setUserEnabledNNPACK>(),
    context_flag<&Context::allowFP16ReductionCPU, &Context::setAllowFP16ReductionCPU>(),
    precision_flag<Float32Backend::MKLDNN, Float32Op::MATMUL>(),
    precision_flag<Float32Backend::MKLDNN, Float32Op::CONV>(),
};

constexpr std::array kAcceleratorFlags{
    context_flag<&Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN>(),
    context_flag<&Context::benchmarkCuDNN, &Context::setBenchmarkCuDNN>(),
    context_flag<&Context::deterministicCuDNN, &Context::setDeterministicCuDNN>(),
    context_flag<&Context::allowFP16AccumulationCuBLAS, &Context::setAllowFP16AccumulationCuBLAS>(),
    context_flag<&Context::linalgPreferredBackend, &Context::setLinalgPreferredBackend>(),
    context_flag<&Context::blasPreferredBackend, &Context::setBlasPreferredBackend>(),
    cublas_reduction_flag<&Context::allowFP16ReductionCuBLAS,
                          &Context::setAllowFP16ReductionCuBLAS>(),
    cublas_reduction_flag<&Context::allowBF16ReductionCuBLAS,
                          &Context::setAllowBF16ReductionCuBLAS>(),
    precision_flag<Float32Backend::CUDA, Float32Op::MATMUL>(),
    precision_flag<Float32Backend::CUDA, Float32Op::CONV>(),
    precision_flag<Float32Backend::CUDA, Float32Op::RNN>(),
    kCarveoutFlag,
    depthwise_kernel_flag(),
    grouped_product_flag(),
    precompiled_kernels_flag(),
};

template <typename Visit>
void for_each_flag(c10::DeviceType device, bool is_pointwise, const Visit& visit) {
  std::size_t index = 0;
  for (const Flag& flag : kPointwiseFlags) visit(flag, index++);
  if (is_pointwise) return;
  // These reach accelerators too: some run oneDNN, and any may hand an op to a CPU kernel.
  for (const Flag& flag : kCpuFlags) visit(flag, index++);
  if (device == c10::kCPU) return;
  for (const Flag& flag : kAcceleratorFlags) visit(flag, index++);
}

}  // namespace

NumericFlags::NumericFlags(c10::DeviceType device, bool is_pointwise)
    : device_(device),
      is_pointwise_(is_pointwise),
      excluded_keys_(c10::impl::tls_local_dispatch_key_set().excluded_),
      values_(read()) {}

NumericFlags::Values NumericFlags::read() const {
  static_assert(kPointwiseFlags.size() + kCpuFlags.size() + kAcceleratorFlags.size() ==
                std::tuple_size_v<Values>);
  Values values{};
  for_each_flag(device_, is_pointwise_, [&](const Flag& flag, std::size_t index) {
    values.at(index) = static_cast<std::int16_t>(flag.get(device_));
  });
  return values;
}

void NumericFlags::change(const Values& from, const Values& to) const {
  if (from == to) return;
  for_each_flag(device_, is_pointwise_, [&](const Flag& flag, std::size_t index) {
    if (from.at(index) != to.at(index)) flag.set(device_, to.at(index));
  });
}

NumericFlags::Scope::Scope(const NumericFlags& wanted) : wanted_(wanted), before_(wanted.read()) {
  wanted_.change(before_, wanted_.values_);
}

NumericFlags::Scope::~Scope() {
  wanted_.change(wanted_.values_, before_);
}

}  // namespace ebbtide::torch_ext
