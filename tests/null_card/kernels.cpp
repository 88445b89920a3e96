#include "tests/null_card/kernels.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <sstream>
#include <utility>

namespace ebbtide::null_card {
namespace {

/// What `<<<...>>>` has said of the thread's next launch.
struct Configuration {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes = 0;
  void* stream = nullptr;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): dim3 never throws.
thread_local Configuration configuration;

/// It needs a Call.
struct LaunchLog {
  bool is_on = false;
  std::ostringstream lines;
  /// By the address of a kernel's stub in the host's code.
  std::unordered_map<const void*, const char*> names;
};

LaunchLog& launch_log() {
  static auto* const log = new LaunchLog;
  return *log;
}

/// NULL_CARD_OP_TIMES needs torch's libraries, so it is loaded only once they are there.
void load_op_times() {
  [[maybe_unused]] static const bool is_loaded = [] {
    const char* path = std::getenv("NULL_CARD_OP_TIMES");
    if (path == nullptr || dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) {
      return false;
    }
    if (dlopen(path, RTLD_NOW) != nullptr) return true;
    std::fprintf(stderr, "null card: %s. Was it built for this torch?\n", dlerror());
    std::abort();
  }();
}

cudaError_t log_and_launch(const void* kernel, dim3 grid, dim3 block, cudaStream_t stream) {
  load_op_times();
  const Call card(0);
  if (LaunchLog& log = launch_log(); log.is_on) {
    log.lines << (log.names.contains(kernel) ? log.names[kernel] : "unknown");
    for (const dim3 sizes : {grid, block}) {
      log.lines << ' ' << sizes.x << ' ' << sizes.y << ' ' << sizes.z;
    }
    log.lines << '\n';
  }
  launch(stream);
  return cudaSuccess;
}

}  // namespace

std::optional<cudaStream_t>& untimed_stream() {
  thread_local std::optional<cudaStream_t> stream;
  return stream;
}

void launch(cudaStream_t stream) {
  const Call card(kLaunchSeconds);
  card->count("launches");
  card->run(stream, kShortestKernelSeconds);
  untimed_stream() = stream;
}

void add_kernel_time(cudaStream_t stream, double flops, std::span<const Operand> operands) {
  // Of the rate of a large product.
  constexpr double kAttentionEfficiency = 0.8;
  const Call card(0);
  const double rate = kAttentionEfficiency * settings().half_flops_per_second;
  card->run(stream, card->kernel_seconds(flops / rate, operands));
}

void run_product(cudaStream_t stream, double flops, bool is_half,
                 std::span<const Operand> operands) {
  const Call card(kLibraryCallSeconds);
  const double rate =
      is_half ? settings().half_flops_per_second : settings().float_flops_per_second;
  card->count("launches");
  card->count("product_flops", flops);
  card->run(stream, kShortestKernelSeconds + card->kernel_seconds(flops / rate, operands));
}

extern "C" {

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc's code calls these.

void __cudaRegisterFunction(void** /*binary*/, const char* stub, char* /*symbol*/,
                            const char* name) {
  const Call card(0);
  launch_log().names[stub] = name;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes,
                                     void* stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t* shared_bytes,
                                       void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** /*arguments*/,
                               std::size_t /*shared_bytes*/, cudaStream_t stream) {
  return log_and_launch(kernel, grid, block, stream);
}

// NOLINTEND(bugprone-reserved-identifier)

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** /*arguments*/,
                             std::size_t /*shared_bytes*/, cudaStream_t stream) {
  return log_and_launch(kernel, grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel,
                                void** /*arguments*/) {
  return log_and_launch(kernel, how->gridDim, how->blockDim, how->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void* /*kernel*/) {
  *found = {};
  found->maxThreadsPerBlock = 1024;
  found->ptxVersion = found->binaryVersion = 86;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* /*kernel*/,
                                                                   int /*threads*/,
                                                                   std::size_t /*shared_bytes*/,
                                                                   unsigned /*flags*/) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel,
                                                          int threads, std::size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, kernel, threads,
                                                                shared_bytes, 0);
}

// Kernels that are compiled while the program runs, as Triton's are.

CUresult cuModuleLoadData(CUmodule* module, const void* /*image*/) {
  create<char>(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule /*module*/, const char* /*name*/) {
  create<char>(kernel);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction /*kernel*/) {
  *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z,
                        unsigned /*shared_bytes*/, CUstream stream, void** /*arguments*/,
                        void** /*extra*/) {
  log_and_launch(kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, stream);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction kernel, void** arguments,
                          void** extra) {
  return cuLaunchKernel(kernel, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX,
                        how->blockDimY, how->blockDimZ, how->sharedMemBytes, how->hStream,
                        arguments, extra);
}

// What null_card.py calls.

/// Returns a line for each launch since the last call: the kernel, its grid and its block. The text
/// lasts until the next call.
const char* null_card_take_launches(bool goes_on_logging) {
  static std::string text;
  const Call card(0);
  launch_log().is_on = goes_on_logging;
  text = std::exchange(launch_log().lines, {}).str();
  return text.c_str();
}

void null_card_time_last_launch(const Operand* operands, std::size_t count) {
  if (const auto stream = std::exchange(untimed_stream(), std::nullopt)) {
    add_kernel_time(*stream, 0, {operands, count});
  }
}

/// The calling thread's clock and the counts so far, as JSON. The text lasts until the next call.
const char* null_card_counts() {
  static std::string text;
  const Call card(0);
  std::ostringstream json;
  json.precision(15);
  json << R"({"seconds": )" << Card::host_seconds() << R"(, "pinned_bytes": )"
       << card->pinned_bytes;
  for (const auto& [name, amount] : card->counts) json << ", \"" << name << "\": " << amount;
  text = json.str() + "}";
  return text.c_str();
}

}  // extern "C"

}  // namespace ebbtide::null_card
