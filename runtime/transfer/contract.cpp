#include "runtime/transfer/contract.h"

#include <array>
#include <stdexcept>

namespace ebbtide::runtime {
namespace {

HostExtent whole_slab(TransferBackend& backend, std::size_t size) {
  const HostExtent slab = backend.allocate_slab(static_cast<std::int64_t>(size));
  if (slab.size() != size) throw std::runtime_error("the host has no memory to copy to");
  return slab;
}

bool copies_through_scattered_extents(DeviceAccess& device, TransferBackend& backend) {
  const HostExtent slab = whole_slab(backend, 5000);
  const HostBlock block{slab.subspan(3001, 1999), slab.subspan(7, 1)};
  void* source = device.upload(pattern(2000, 1));
  void* target = device.upload(pattern(2000, 2));
  backend.copy_out(source, block)->await();
  backend.copy_in(target, block)->await();
  return device.download(target, 2000) == pattern(2000, 1);
}

bool keeps_many_copies_apart(DeviceAccess& device, TransferBackend& backend) {
  constexpr std::size_t kCopies = 16;
  constexpr std::size_t kSize = 100'000;
  const HostExtent slab = whole_slab(backend, kCopies * kSize);
  const auto block = [&](std::size_t at) { return HostBlock{slab.subspan(at * kSize, kSize)}; };
  std::vector<std::unique_ptr<Copy>> copies;
  std::vector<void*> targets;
  for (std::size_t index = 0; index < kCopies; ++index) {
    targets.push_back(device.upload(pattern(kSize, index)));
    copies.push_back(backend.copy_out(targets.back(), block(index)));
  }
  // Destroying a copy awaits it.
  copies.clear();
  for (std::size_t index = 0; index < kCopies; ++index) {
    copies.push_back(backend.copy_in(targets[kCopies - 1 - index], block(index)));
  }
  for (std::size_t index = 0; index < kCopies; ++index) {
    copies[index]->await();
    if (device.download(targets[kCopies - 1 - index], kSize) != pattern(kSize, index)) return false;
  }
  return true;
}

constexpr std::array kRules{
    TransferRule{"scattered host memory", &copies_through_scattered_extents},
    TransferRule{"many at once", &keeps_many_copies_apart},
    TransferRule{"in order with compute", &copies_between_compute}};

}  // namespace

std::span<const TransferRule> transfer_rules() {
  return kRules;
}

bool copies_between_compute(DeviceAccess& device, TransferBackend& backend) {
  constexpr std::size_t kSize = 1 << 22;
  const HostBlock block{whole_slab(backend, kSize)};
  void* scratch = device.upload(Bytes(kSize));
  const std::array results{device.upload(Bytes(kSize)), device.upload(Bytes(kSize)),
                           device.upload(Bytes(kSize)), device.upload(Bytes(kSize))};
  for (int round = 0; round < 4; round += 2) {
    device.fill(scratch, round + 1, kSize);
    backend.copy_out(scratch, block)->await();
    device.fill(scratch, round, kSize);
    device.duplicate(results.at(round), scratch, kSize);
    backend.copy_in(scratch, block)->await();
    device.duplicate(results.at(round + 1), scratch, kSize);
  }
  bool is_right = true;
  for (int index = 0; index < 4; ++index) {
    const Bytes expected(kSize, static_cast<std::byte>(index));
    is_right = device.download(results.at(index), kSize) == expected && is_right;
  }
  return is_right;
}

Bytes pattern(std::size_t size, std::size_t seed) {
  Bytes bytes(size);
  for (std::size_t at = 0; at < size; ++at) {
    bytes[at] = static_cast<std::byte>(at * 31 + at / 251 + seed);
  }
  return bytes;
}

}  // namespace ebbtide::runtime
