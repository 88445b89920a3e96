#include "tests/virtual/block_cache.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <utility>

namespace ebbtide::virtual_device {
namespace {

constexpr std::int64_t kGrainBytes = 512;
constexpr std::int64_t kLargestSmallMebibytes = 1;
constexpr std::int64_t kSmallSegmentMebibytes = 2;
constexpr std::int64_t kLargestSharingMebibytes = 10;
constexpr std::int64_t kSharedSegmentMebibytes = 20;

std::int64_t scaled_bytes(std::int64_t mebibytes) {
  return mebibytes * static_cast<std::int64_t>(Machine::get().behaviour.mebibyte_bytes);
}

std::int64_t round_up(std::int64_t bytes, std::int64_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

/// Reads as NaN in every floating-point type of 16 bits or more, and differs from call to call.
void poison(std::span<std::byte> memory) {
  constexpr std::uint64_t kNanBits = 0x7ff1'7ff1'7ff1'7ff1;
  static std::mt19937_64 random;
  const std::uint64_t word = random() | kNanBits;
  for (std::size_t at = 0; at < memory.size(); at += sizeof(word)) {
    std::memcpy(&memory[at], &word, sizeof(word));
  }
}

}  // namespace

void BlockCache::Gauge::add(std::int64_t bytes) {
  current_bytes += bytes;
  peak_bytes = std::max(peak_bytes, current_bytes);
  ever_added_bytes += std::max<std::int64_t>(bytes, 0);
}

BlockCache::FreeKey BlockCache::key_of(Blocks::iterator block) {
  return {block->second.stream->id, block->second.is_small, block->second.bytes, block->first};
}

std::byte* BlockCache::allocate(std::int64_t bytes, Stream& stream) {
  collect_waiting();
  std::byte* start = nullptr;
  if (!strikes(Machine::get().behaviour.allocations_before_failure)) {
    start = try_allocate(round_up(bytes, kGrainBytes), stream);
    if (start != nullptr) return start;
    ++figures.flushes;
    empty();
    start = try_allocate(round_up(bytes, kGrainBytes), stream);
  }
  if (start == nullptr) ++figures.refusals;
  return start;
}

std::byte* BlockCache::try_allocate(std::int64_t bytes, Stream& stream) {
  const bool is_small = bytes <= scaled_bytes(kLargestSmallMebibytes);
  const auto fit = free_.lower_bound({stream.id, is_small, bytes, nullptr});
  if (fit == free_.end() || std::get<0>(*fit) != stream.id || std::get<1>(*fit) != is_small) {
    return add_segment(bytes, stream, is_small) ? try_allocate(bytes, stream) : nullptr;
  }
  std::byte* start = std::get<3>(*fit);
  Block& block = blocks_.at(start);
  free_.erase(fit);
  const std::int64_t rest_bytes = block.bytes - bytes;
  if (rest_bytes > (is_small ? 0 : scaled_bytes(kLargestSmallMebibytes))) {
    Block rest = block;
    rest.bytes = rest_bytes;
    free_.insert(key_of(blocks_.emplace(start + bytes, rest).first));
    block.bytes = bytes;
  }
  block.is_free = false;
  figures.allocated.add(block.bytes);
  ++Machine::get().counts["allocations"];
  return start;
}

bool BlockCache::add_segment(std::int64_t bytes, Stream& stream, bool is_small) {
  Block block{.stream = &stream, .is_small = is_small, .is_free = true};
  block.bytes = bytes < scaled_bytes(kLargestSharingMebibytes)
                    ? scaled_bytes(is_small ? kSmallSegmentMebibytes : kSharedSegmentMebibytes)
                    : round_up(bytes, scaled_bytes(kSmallSegmentMebibytes));
  block.segment = Machine::get().allocate(device_, block.bytes);
  if (block.segment == nullptr) return false;
  figures.reserved.add(block.bytes);
  free_.insert(key_of(blocks_.emplace(block.segment, block).first));
  return true;
}

bool BlockCache::free(void* start) {
  const auto block = blocks_.find(static_cast<std::byte*>(start));
  if (block == blocks_.end()) return false;
  figures.allocated.add(-block->second.bytes);
  if (block->second.other_streams.empty()) {
    make_free(block);
    return true;
  }
  Waiting& waiting = waiting_.emplace_back(Waiting{block->first});
  for (Stream* stream : std::exchange(block->second.other_streams, {})) {
    Machine::get().record(waiting.events.emplace_back(), *stream);
  }
  return true;
}

void BlockCache::record_stream(void* start, Stream& stream) {
  const auto block = blocks_.find(static_cast<std::byte*>(start));
  if (block != blocks_.end() && block->second.stream != &stream) {
    block->second.other_streams.insert(&stream);
  }
}

void BlockCache::collect_waiting() {
  std::erase_if(waiting_, [&](const Waiting& waiting) {
    const auto is_over = [](const Event& event) { return Machine::get().query(event); };
    if (!std::ranges::all_of(waiting.events, is_over)) return false;
    make_free(blocks_.find(waiting.start));
    return true;
  });
}

void BlockCache::make_free(Blocks::iterator block) {
  const std::span<std::byte> memory(block->first, block->second.bytes);
  Machine::get().submit(
      *block->second.stream,
      {.label = "reuse of a freed block", .writes = {memory}, .run = [memory] { poison(memory); }});
  block->second.is_free = true;
  if (const auto next = std::next(block); next != blocks_.end() && next->second.is_free &&
                                          next->second.segment == block->second.segment) {
    free_.erase(key_of(next));
    block->second.bytes += next->second.bytes;
    blocks_.erase(next);
  }
  if (block->first != block->second.segment && std::prev(block)->second.is_free) {
    const auto before = std::prev(block);
    free_.erase(key_of(before));
    before->second.bytes += block->second.bytes;
    blocks_.erase(std::exchange(block, before));
  }
  free_.insert(key_of(block));
}

void BlockCache::empty() {
  Machine::get().synchronize_device(device_);
  collect_waiting();
  std::erase_if(free_, [&](const FreeKey& key) {
    const auto block = blocks_.find(std::get<3>(key));
    const auto next = std::next(block);
    if (block->first != block->second.segment ||
        (next != blocks_.end() && next->second.segment == block->second.segment)) {
      return false;
    }
    figures.reserved.add(-block->second.bytes);
    Machine::get().free(block->first);
    blocks_.erase(block);
    return true;
  });
}

}  // namespace ebbtide::virtual_device
