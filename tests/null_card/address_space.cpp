#include "tests/null_card/address_space.h"

#include <sys/mman.h>
#include <unistd.h>

#include "tests/null_card/settings.h"

namespace ebbtide::null_card {
namespace {

constexpr std::size_t kAlignmentBytes = 2 * kMebibyte;
constexpr std::size_t kSharedBytes = 16 * kMebibyte;

std::uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

void share_pages(std::byte* start, std::size_t bytes) {
  static const int file = [] {
    const int made = memfd_create("null_card", MFD_CLOEXEC);
    return ftruncate(made, kSharedBytes) == 0 ? made : -1;
  }();
  for (std::size_t at = 0; at + kSharedBytes <= bytes; at += kSharedBytes) {
    const int access = PROT_READ | PROT_WRITE;
    // The rest then keeps pages of its own.
    if (mmap(start + at, kSharedBytes, access, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
      return;
  }
}

}  // namespace

void* AddressSpace::map(std::size_t bytes, Place place) {
  const int access = place == Place::kCard ? PROT_NONE : PROT_READ | PROT_WRITE;
  auto* start = static_cast<std::byte*>(mmap(nullptr, bytes + kAlignmentBytes, access,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  const std::size_t padding_bytes = -address_of(start) % kAlignmentBytes;
  munmap(start, padding_bytes);
  start += padding_bytes;
  munmap(start + bytes, kAlignmentBytes - padding_bytes);
  if (place == Place::kPinned) share_pages(start, bytes);
  add(start, bytes, place);
  return start;
}

std::size_t AddressSpace::unmap(void* start) {
  const std::size_t bytes = remove(start);
  munmap(start, bytes);
  return bytes;
}

void AddressSpace::add(void* start, std::size_t bytes, Place place) {
  ranges_[address_of(start)] = {bytes, place};
}

std::size_t AddressSpace::remove(void* start) {
  const auto node = ranges_.extract(address_of(start));
  return node ? node.mapped().bytes : 0;
}

Place AddressSpace::place_of(const void* pointer) const {
  const auto after = ranges_.upper_bound(address_of(pointer));
  if (after == ranges_.begin()) return Place::kPageable;
  const auto& [start, range] = *std::prev(after);
  return address_of(pointer) < start + range.bytes ? range.place : Place::kPageable;
}

}  // namespace ebbtide::null_card
