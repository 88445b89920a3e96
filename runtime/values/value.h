#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "planner/graph.h"
#include "runtime/transfer/transfer.h"
#include "runtime/values/details.h"
#include "runtime/values/device.h"

namespace ebbtide::runtime {

struct Value;
using Values = boost::container::small_vector<Value*, 4>;

/// How to make some values again. While any output points to it, each input can be had: it is
/// held, or on the host, or has a recipe itself. An input without a recipe is called a root.
struct Recipe {
  std::unique_ptr<Kernel> kernel;
  Values inputs;
  Values outputs;
  /// The input that the op writes into, which becomes outputs[0].
  Value* overwritten = nullptr;
  double seconds = 0;
  /// Outputs and workspace.
  std::int64_t running_bytes = 0;
  /// Rises from op to op, across steps.
  std::int64_t tick = 0;
  /// If set, a replay must give outputs with this sample.
  std::optional<std::uint64_t> sample;
  std::uint64_t visit = 0;
};

/// What autograd's saved tensors point to. It follows a storage from version to version, as they
/// would without Ebbtide.
struct Save {
  /// For the front end's use.
  struct Attachment {
    virtual ~Attachment() = default;
  };

  Value* value = nullptr;
  std::int32_t count = 0;
  std::unique_ptr<Attachment> attachment;
};

/// One storage at one version.
struct Value {
  std::int64_t bytes = 0;
  /// Null while it is off the device.
  std::unique_ptr<Buffer> buffer;
  HostBlock host;
  /// Under way in either direction.
  std::unique_ptr<Copy> copy;
  Recipe* recipe = nullptr;
  boost::container::small_vector<Recipe*, 2> readers;
  std::unique_ptr<Save> save;

  /// Of its contents, where a write that no op announces is to be noticed.
  std::optional<std::uint64_t> fingerprint;
  /// Its contents, where such a write is to be survived.
  std::unique_ptr<Buffer> backup;

  /// When it was last saved or read by a recipe, which tells when backward will want it.
  std::int64_t tick = 0;
  std::int64_t first_saved_tick = 0;
  std::uint64_t visit = 0;
  /// In the graph of the open step. Set it through Residency::set_id.
  planner::ValueId id = planner::kNone;
  /// Places in Residency's lists.
  std::int32_t watch_index = -1;
  std::int32_t evictable_index = -1;
  /// Running replays that read it, and replays queued behind them that will.
  std::int32_t pins = 0;
  std::int32_t wants = 0;

  Shape shape;
  planner::Placement placement = planner::Placement::kAny;
  /// As of the last look; it can only have turned false since.
  bool is_with_program = false;
  bool is_held = false;
  bool is_held_by_plan = false;
  bool is_arriving = false;
  /// A parameter: alive all step, so never watched.
  bool is_weight = false;
  /// Not made by the step, or written with gradients off. It may be a weight that FSDP has
  /// gathered.
  bool is_foreign = false;
  /// Saved in this step, and not evicted so far.
  bool counts_as_kept = false;

  [[nodiscard]] bool is_saved() const { return save != nullptr; }
  [[nodiscard]] bool is_on_device() const { return buffer != nullptr; }
  [[nodiscard]] bool is_on_host() const { return !host.empty(); }
  [[nodiscard]] bool has_own_copy() const { return is_on_device() || is_on_host(); }
  [[nodiscard]] bool is_read_root() const { return recipe == nullptr && !readers.empty(); }
  /// Someone is counting on getting it back.
  [[nodiscard]] bool is_needed() const { return is_saved() || wants > 0 || pins > 0; }
};

/// An unordered set with constant-time changes; each value knows its own place in it.
template <std::int32_t Value::*kIndex>
class ValueList {
 public:
  void set(Value& value, bool is_member) {
    std::int32_t& index = value.*kIndex;
    if (is_member == (index >= 0)) return;
    if (is_member) {
      index = static_cast<std::int32_t>(values_.size());
      values_.push_back(&value);
      return;
    }
    values_[index] = values_.back();
    values_[index]->*kIndex = index;
    values_.pop_back();
    index = -1;
  }
  [[nodiscard]] const std::vector<Value*>& values() const { return values_; }

 private:
  std::vector<Value*> values_;
};

}  // namespace ebbtide::runtime
