// Allocations and copies.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tests/null_card/card.h"

namespace ebbtide::null_card {
namespace {

constexpr std::size_t kCardPageBytes = 2 * kMebibyte;

std::size_t in_pages(std::size_t bytes) {
  return (bytes + kCardPageBytes - 1) / kCardPageBytes * kCardPageBytes;
}

std::size_t free_bytes(const Call& card) {
  return settings().total_bytes - settings().context_bytes - card->used_bytes;
}

bool take_card_memory(const Call& card, std::size_t bytes) {
  const bool fits = in_pages(bytes) <= free_bytes(card);
  card->count("mallocs");
  card->count("refusals", fits ? 0 : 1);
  if (fits) card->used_bytes += in_pages(bytes);
  return fits;
}

bool take_pinned_memory(const Call& card, std::size_t bytes) {
  const bool fits = card->pinned_bytes + bytes <= settings().pin_limit_bytes;
  if (fits) card->pinned_bytes += bytes;
  return fits;
}

/// The host reads zeros, but a single byte as true, which is what checks of a condition expect.
void deliver(void* to, std::size_t bytes, Place place) {
  constexpr std::size_t kLargestFilledBytes = 64 << 10;
  if (bytes <= kLargestFilledBytes) {
    std::memset(to, bytes == 1 ? 1 : 0, bytes);
  } else if (place == Place::kPageable) {
    // Pages that are given back read as zeros, and take no RAM.
    const std::size_t page_bytes = getpagesize();
    const std::size_t head_bytes = -reinterpret_cast<std::uintptr_t>(to) % page_bytes;
    const std::size_t tail_bytes = (bytes - head_bytes) % page_bytes;
    auto* const start = static_cast<std::byte*>(to);
    std::memset(start, 0, head_bytes);
    madvise(start + head_bytes, bytes - head_bytes - tail_bytes, MADV_DONTNEED);
    std::memset(start + bytes - tail_bytes, 0, tail_bytes);
  }
}

void copy_over_link(const Call& card, cudaStream_t stream, std::size_t bytes, bool is_in,
                    bool is_pageable) {
  // The driver takes a pageable copy through a pinned buffer of this size.
  constexpr std::size_t kStagedBytes = 64 << 10;
  constexpr double kPageableSlowdown = 1.5;
  double& engine_seconds = card->copy_engine_seconds[is_in && settings().copy_engines > 1];
  double& stream_seconds = card->ready_seconds(stream);
  engine_seconds = stream_seconds =
      std::max(engine_seconds, stream_seconds) + kShortestKernelSeconds +
      bytes / settings().link_bytes_per_second * (is_pageable ? kPageableSlowdown : 1);
  card->count(is_in ? "bytes_in" : "bytes_out", bytes);
  if (is_pageable && (!is_in || bytes > kStagedBytes)) Card::host_seconds() = stream_seconds;
}

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = free_bytes(Call(20 * kCallSeconds));
  *total = settings().total_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** start, std::size_t bytes) {
  const Call card(kMapSeconds);
  if (!take_card_memory(card, bytes)) return last_error() = cudaErrorMemoryAllocation;
  *start = card->addresses.map(in_pages(bytes), Place::kCard);
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  if (start == nullptr) return cudaSuccess;
  const Call card(kMapSeconds);
  card->count("frees");
  card->wait_for_all();
  card->used_bytes -= card->addresses.unmap(start);
  return cudaSuccess;
}

// The cudaMallocAsync allocator, as far as it takes to recognise it.

cudaError_t cudaMallocAsync(void** start, std::size_t bytes, cudaStream_t /*stream*/) {
  Call(0)->count("pool_bytes", bytes);
  return cudaMalloc(start, bytes);
}

cudaError_t cudaFreeAsync(void* start, cudaStream_t /*stream*/) {
  const Call card;
  card->used_bytes -= card->addresses.unmap(start);
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*name*/, void* value) {
  as<std::uint64_t>(value) = Call()->counts["pool_bytes"];
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** start, std::size_t bytes, unsigned /*flags*/) {
  const Call card(bytes / kPinBytesPerSecond);
  if (!take_pinned_memory(card, bytes)) return last_error() = cudaErrorMemoryAllocation;
  *start = card->addresses.map(bytes, Place::kPinned);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* start) {
  const Call card;
  card->pinned_bytes -= card->addresses.unmap(start);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* start, std::size_t bytes, unsigned /*flags*/) {
  const Call card(bytes / kPinBytesPerSecond);
  if (!take_pinned_memory(card, bytes)) return last_error() = cudaErrorMemoryAllocation;
  card->addresses.add(start, bytes, Place::kPinned);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  const Call card;
  card->pinned_bytes -= card->addresses.remove(start);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  const Place place = Call()->addresses.place_of(pointer);
  *found = {.type = place == Place::kCard     ? cudaMemoryTypeDevice
                    : place == Place::kPinned ? cudaMemoryTypeHost
                                              : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

/// Triton asks for each tensor's address on the card.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute /*name*/, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(value) = pointer;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's pointers are integers.
  const Place place = Call(0)->addresses.place_of(reinterpret_cast<void*>(pointer));
  return place == Place::kPageable ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// Expandable segments. A handle is its size.

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp* /*kind*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *bytes = kCardPageBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, std::size_t bytes, std::size_t /*alignment*/,
                             CUdeviceptr /*wish*/, unsigned long long /*flags*/) {
  *start = reinterpret_cast<CUdeviceptr>(Call()->addresses.map(bytes, Place::kCard));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* /*kind*/, unsigned long long /*flags*/) {
  *handle = bytes;
  return take_card_memory(Call(kMapSeconds / 4), bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const Call card(kMapSeconds / 4);
  card->count("frees");
  card->used_bytes -= handle;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const Call card(kLaunchSeconds);
  const Place target = card->addresses.place_of(to);
  const Place source = card->addresses.place_of(from);
  if (target == Place::kCard && source == Place::kCard) {
    card->run(stream, 2 * bytes / settings().memory_bytes_per_second);
    return cudaSuccess;
  }
  copy_over_link(card, stream, bytes, target == Place::kCard,
                 target == Place::kPageable || source == Place::kPageable);
  if (target != Place::kCard) deliver(to, bytes, target);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* /*start*/, int /*value*/, std::size_t bytes,
                            cudaStream_t stream) {
  Call(kLaunchSeconds)->run(stream, bytes / settings().memory_bytes_per_second);
  return cudaSuccess;
}

}  // extern "C"

}  // namespace ebbtide::null_card
