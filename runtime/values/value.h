#pragma once

#include <algorithm>
#include <boost/container/small_vector.hpp>
#include <boost/intrusive/unordered_set_hook.hpp>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "planner/graph.h"
#include "runtime/transfer/transfer.h"
#include "runtime/values/checksum.h"
#include "runtime/values/details.h"
#include "runtime/values/device.h"

namespace ebbtide::runtime {

struct Value;
using Values = boost::container::small_vector<Value*, 4>;

/// An op's read of a small part of a large value. Hashing all of the value for each such read would
/// take far longer than the op.
struct PartialRead {
  Value* value = nullptr;
  /// Empty if indices pick the part. The op's outputs are then compared after each replay.
  std::optional<Region> region;
  /// Of the region, as the op read it.
  std::uint64_t fingerprint = 0;
  /// It is known to agree with the fingerprint of the whole value.
  bool is_confirmed = false;
};

/// Which op of the program a recipe is of.
struct OpOrigin {
  /// As in OpCall.
  std::string_view name;
  std::uint64_t kind = 0;
  /// Stands for the op together with the kinds of all ops before it in its step.
  std::uint64_t site = 0;
  /// Its place in the open step; kNone if it ran in an earlier one.
  planner::OpId op = planner::kNone;
};

/// How to make some values again. While any output points to it, each input can be had: it is
/// held, or on the host, or has a recipe itself. An input without a recipe is called a root.
struct Recipe {
  Pooled<Kernel> kernel;
  Values inputs;
  Values outputs;
  /// The input that the op writes into, which becomes outputs[0].
  Value* overwritten = nullptr;
  double seconds = 0;
  /// What the op takes while it runs: its outputs and its workspace.
  std::int64_t running_bytes = 0;
  /// When the op first ran. Ticks rise from op to op, across steps.
  std::int64_t tick = 0;
  std::vector<PartialRead> partial_reads;
  OpOrigin origin;
  /// As in OpCall.
  bool reads_lent_input = false;
  /// The last walk that reached it; see Residency::new_visit.
  std::uint64_t visit = 0;

  [[nodiscard]] bool has_missing_output() const;
};

/// What autograd's saved tensors point to. It follows a storage from version to version, as they
/// would without Ebbtide.
struct Save {
  /// Whatever the front end wants to keep with the save.
  struct Attachment {
    virtual ~Attachment() = default;
  };

  Value* value = nullptr;
  std::int32_t count = 0;
  std::unique_ptr<Attachment> attachment;
};

/// What the front end has noted of the op that last wrote a value. Its texts last for good.
struct Provenance {
  /// Null if no op of a step has.
  const char* op_name = nullptr;
  /// Why that op cannot be replayed; null if it can.
  const char* obstacle = nullptr;
  /// When it ran.
  std::int64_t tick = 0;
  /// As in OpDetail.
  std::uintptr_t owner = 0;
  /// It may be a custom kernel's buffer, which that is free to write again through its pointer.
  bool may_be_kernels_buffer = false;
};

/// One storage at one version. The members that every op touches come first.
struct Value {
  /// How much of it is compared after a replay.
  enum class Comparison : std::uint8_t {
    kAsConfigured,
    /// Indices picked its op's reads, so no fingerprint of those can stand in.
    kWhole,
    /// Its op may leave bytes unwritten.
    kNone,
  };

  std::int64_t bytes = 0;
  /// Null while the value is off the device.
  BufferPtr buffer;
  /// The buffer's identity, by which Residency finds the value while it is on the device.
  const void* identity = nullptr;
  boost::intrusive::unordered_set_member_hook<
      boost::intrusive::link_mode<boost::intrusive::normal_link>>
      index_hook;
  Recipe* recipe = nullptr;
  /// Its place in the graph of the open step. Set it through Residency::set_id.
  planner::ValueId id = planner::kNone;
  planner::Placement placement = planner::Placement::kAny;
  /// The program had a reference at the last poll. It may have let go since.
  bool is_with_program = false;
  /// The runtime keeps the storage alive.
  bool is_held = false;
  /// The plan counts on having it, whether or not anything else does.
  bool is_held_by_plan = false;
  /// The online policy has remade it for one replay, and keeps it for others while there is room.
  bool is_cached = false;
  /// Its copy from the host is under way.
  bool is_arriving = false;
  /// It is on the host only to save time, so it may yet be dropped from there and replayed.
  bool may_leave_host = false;
  /// A parameter or buffer. It is alive all step, so it is never polled.
  bool is_weight = false;
  /// The front end moves it to the host and back by itself, inside memory that it has set apart.
  bool is_paged = false;
  /// It is a weight that had a gradient already when the step first used it.
  bool has_gradient = false;
  /// The step did not make it, or wrote it with gradients off. It may be a weight that FSDP has
  /// gathered.
  bool is_foreign = false;
  /// It was saved in this step, and has not been evicted so far.
  bool counts_as_kept = false;
  /// The program has had it since it was made, and the front end knows of nothing that would read
  /// its bytes unseen. So they may be taken from under the program.
  bool is_movable = false;
  /// Some recipe has a PartialRead of it.
  bool is_read_in_part = false;
  /// A replay has given it other bits than it had, so backward must not read it.
  bool is_refuted = false;
  Comparison comparison = Comparison::kAsConfigured;
  /// Its places in Residency's lists.
  std::int32_t polled_index = -1;
  std::int32_t evictable_index = -1;
  /// How many running replays read it, and how many replays queued behind them will.
  std::int32_t pins = 0;
  std::int32_t wants = 0;
  Pooled<Save> save;
  boost::container::small_vector<Recipe*, 2> readers;
  HostBlock host;
  /// A copy that is under way, in either direction.
  std::unique_ptr<Copy> copy;

  /// The storage that the program still refers to, while the bytes are not in it. The value counts
  /// as saved meanwhile.
  BufferPtr vacated;
  /// The tick of the last op that has used it, or of the next one if that is about to.
  std::int64_t used_tick = 0;

  /// A hash of its contents, taken where a write that no op announces must be noticed.
  std::optional<std::uint64_t> fingerprint;
  /// A copy of its contents, made where such a write must be survived.
  BufferPtr backup;
  /// What a replay must give. Null until it is dropped, and once the program has had it again.
  Checksum checksum;
  Sample sample;
  /// The Verifier's number for the replay that made it, if there was nothing to compare it with.
  std::int64_t unchecked_replay = -1;

  /// When it was last saved or read by a recipe, which tells when backward will want it.
  std::int64_t tick = 0;
  std::int64_t first_saved_tick = 0;
  /// The last walk that reached it; see Residency::new_visit.
  std::uint64_t visit = 0;
  Shape shape;
  Provenance provenance;

  /// What it counts for in the step's graph.
  [[nodiscard]] std::int64_t graph_bytes() const { return is_paged ? 0 : bytes; }
  [[nodiscard]] bool is_saved() const { return save != nullptr; }
  [[nodiscard]] bool is_on_device() const { return buffer != nullptr; }
  [[nodiscard]] bool is_on_host() const { return !host.empty(); }
  [[nodiscard]] bool has_own_copy() const { return is_on_device() || is_on_host(); }
  [[nodiscard]] bool is_read_root() const { return recipe == nullptr && !readers.empty(); }
  /// Whether backward or a replay is counting on getting it back.
  [[nodiscard]] bool is_needed() const { return is_saved() || wants > 0 || pins > 0; }
};

inline bool Recipe::has_missing_output() const {
  return std::ranges::any_of(
      outputs, [](const Value* output) { return output != nullptr && !output->has_own_copy(); });
}

}  // namespace ebbtide::runtime
