#pragma once

#include <set>
#include <tuple>

#include "tests/virtual/machine.h"

namespace ebbtide::virtual_device {

/// One device's caching allocator, with the rules of PyTorch's: a pool for each stream and size
/// class, best fit, segments that are split and merged but never moved, and a flush before it
/// gives up. Its size classes are a sixteenth as large, to suit small models. Hold the machine's
/// mutex.
class BlockCache {
 public:
  struct Gauge {
    std::int64_t current_bytes = 0;
    std::int64_t peak_bytes = 0;
    std::int64_t ever_added_bytes = 0;

    void add(std::int64_t bytes);
  };
  struct Figures {
    Gauge allocated;
    Gauge reserved;
    std::int64_t flushes = 0;
    std::int64_t refusals = 0;
  };

  explicit BlockCache(int device) : device_(device) {}

  /// Null when the device is out of memory.
  std::byte* allocate(std::int64_t bytes, Stream& stream);
  /// False if the block is not this cache's. The block's stream may reuse it at once, so it is
  /// poisoned there, by a write that races with any use that is not ordered first.
  bool free(void* start);
  /// Once freed, the block waits for what that stream has been given by then.
  void record_stream(void* start, Stream& stream);
  void empty();

  Figures figures;

 private:
  struct Block {
    std::int64_t bytes = 0;
    Stream* stream = nullptr;
    bool is_small = false;
    std::byte* segment = nullptr;
    bool is_free = false;
    std::set<Stream*> other_streams;
  };
  struct Waiting {
    std::byte* start;
    std::vector<Event> events;
  };
  using Blocks = std::map<std::byte*, Block>;
  using FreeKey = std::tuple<int, bool, std::int64_t, std::byte*>;

  static FreeKey key_of(Blocks::iterator block);
  std::byte* try_allocate(std::int64_t bytes, Stream& stream);
  bool add_segment(std::int64_t bytes, Stream& stream, bool is_small);
  void collect_waiting();
  void make_free(Blocks::iterator block);

  int device_;
  Blocks blocks_;
  std::set<FreeKey> free_;
  std::vector<Waiting> waiting_;
};

}  // namespace ebbtide::virtual_device
