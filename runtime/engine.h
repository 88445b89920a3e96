#pragma once

#include <ebbtide/stats.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "runtime/execute/budget_keeper.h"
#include "runtime/execute/coasting.h"
#include "runtime/plans/navigator.h"
#include "runtime/record/step_meter.h"

namespace ebbtide::runtime {

struct EngineOptions {
  planner::Limits limits;
  /// Engine::before_allocation is called for every allocation. If not, room is made ahead of each
  /// op from OpCall::likely_bytes.
  bool sees_allocations = true;
  /// Followed in place of a new plan, for a step that it proves to suit.
  std::shared_ptr<const planner::SavedPlan> saved_plan;
  Warn warn = [](const std::string&) {};
  NotePlan note_plan = [](const planner::Problem&, const planner::Plan&) {};
  /// Asked when the budget cannot be kept: going over it does less harm than stopping now would.
  std::function<bool()> may_exceed = [] { return false; };
  /// Asks whatever else shares the device to free this much. Returns whether anything went.
  std::function<bool(std::int64_t bytes)> shed_elsewhere = [](std::int64_t) { return false; };
};

/// An op that is about to run.
struct OpCall {
  std::string_view name;
  /// Of all that tells it from other ops, apart from sizes and the values below.
  std::uint64_t hash = 0;
  /// Each value once. begin_op replaces one whose storage turns out to have changed.
  Values reads;
  /// Each value once. begin_op replaces each with the value for its new contents.
  Values writes;
  /// It can be run again, given `reads`, and writes into at most one of them. begin_op may
  /// clear this.
  bool is_replayable = false;
  bool is_backward = false;
  /// Where allocations are not seen: the room that it probably needs, and that it surely does.
  std::int64_t likely_bytes = 0;
  std::int64_t certain_bytes = 0;
  /// It replaces all of writes[0] without reading it, so a replay can start from fresh memory.
  bool fills = false;
  /// Set by begin_op: the old value of the read that it writes into, and the value that results
  /// from that or from filling.
  Value* overwritten = nullptr;
  Value* rewritten = nullptr;
};

/// What came of it. An op that threw has no kernel.
struct OpResult {
  /// Newly adopted.
  Values outputs;
  /// Its replay gives OpCall::rewritten, if there is one, and then the outputs.
  std::unique_ptr<Kernel> kernel;
  /// Compare each replay with the first run.
  bool is_checked = false;
  double seconds = 0;
  /// The most that it added to memory, where the engine does not see allocations.
  std::optional<std::int64_t> rise_bytes;
  OpDetail detail;
};

/// The runtime's front door: told what the program does, it keeps the program inside the budget.
/// Values outlive the step that made them for as long as they are saved. Not thread-safe. Any call
/// that can allocate may throw OverBudget, and leaves the engine sound when it does.
class Engine {
 public:
  Engine(Device& device, std::unique_ptr<TransferBackend> transfer, EngineOptions options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// In the first step, `unknown_bytes` stay free for tensors that it will turn out to read.
  /// `forgotten_bytes` of what the last step was to remember are gone, and will be counted late
  /// again.
  void begin_step(std::int64_t unknown_bytes, std::int64_t forgotten_bytes = 0);
  /// Right after begin_step. The sizes let the right plan be chosen at once, or the step coast.
  void announce_inputs(std::span<const std::int64_t> sizes_bytes);
  void end_step(bool is_complete, const ReadTimes& read_times);
  [[nodiscard]] bool is_in_step() const { return recorder_.is_recording(); }
  [[nodiscard]] bool is_following_plan() const { return follower_.is_following(); }
  /// Whether the times of the step's ops are of any use.
  [[nodiscard]] bool wants_times() const {
    return navigator_.wants_times() && !coasting_.has_begun();
  }
  [[nodiscard]] planner::OpId op_count() const { return recorder_.op_count(); }

  /// While it is on, an op that has room may run with no begin_op and end_op.
  [[nodiscard]] Coasting& coasting() { return coasting_; }

  /// Only in a step. Every begin_op that returns must be followed by end_op.
  void begin_op(OpCall& call);
  /// Between the two, for an op whose needs were left to a plan that it has turned out to leave.
  void make_room_for(const OpCall& call);
  void end_op(const OpCall& call, OpResult result);
  /// For a write that is no op of this engine's step: keeps what saved values rest on.
  void before_write(Value& value);
  /// The program is about to hand the storage to code that may write it unseen.
  void before_export(Value& value);

  /// The value, which the program holds, is never recomputed, and is placed as told.
  void restrict(Value& value, planner::Placement placement);

  Save& save(Value& value);
  void release(Save& save);
  /// Gives the saved value to the program, which must take a reference before the next call.
  Value& unpack(Save& save, std::int64_t saved_tick);
  [[nodiscard]] std::int64_t tick() const { return tick_; }
  [[nodiscard]] std::int64_t save_count() const { return save_count_; }

  void before_allocation(std::int64_t bytes);
  /// Memory that was in use all along has only now been counted. Later steps will count the
  /// `remembered_bytes` among it from their start.
  void note_late_bytes(std::int64_t bytes, std::int64_t remembered_bytes = 0);
  /// After the device has really run out. Returns whether anything was freed.
  bool shed(std::int64_t bytes);

  /// Of the open step so far, or else of the last one. Leaves stall_seconds to the caller.
  [[nodiscard]] Stats stats();
  [[nodiscard]] Residency& residency() { return residency_; }
  [[nodiscard]] BudgetKeeper& keeper() { return keeper_; }
  [[nodiscard]] const PlanCache& plan_cache() const { return navigator_.cache(); }
  [[nodiscard]] const StepMeter& meter() const { return meter_; }

 private:
  void look(bool at_all);
  void take_back(Value& value);
  void trim(Value& value);
  void meet(Value& value);
  void follow_plan(std::uint64_t hash);
  /// Returns whether the bytes fit.
  bool make_room(std::int64_t bytes);
  void require_room(std::int64_t bytes);
  void reserve(std::int64_t certain_bytes, std::int64_t likely_bytes);
  void guard_reads(OpCall& call);
  void verify_live_reads();
  Value& overwrite(Value& value);
  void add_recipe(const OpCall& call, OpResult& result, std::int64_t rise_bytes);
  void note_eviction();
  void finish_op(double seconds, std::int64_t rise_bytes, const OpDetail& detail);
  [[nodiscard]] std::int64_t background_bytes();

  Device& device_;
  EngineOptions options_;
  Residency residency_;
  Recorder recorder_;
  WriteGuard guard_;
  OnlinePolicy policy_;
  BudgetKeeper keeper_;
  Follower follower_;
  Navigator navigator_;
  Coasting coasting_;
  StepMeter meter_;

  std::int64_t tick_ = 0;
  std::int64_t save_count_ = 0;
  std::int64_t late_bytes_ = 0;
  /// The most of any complete step: what one step makes, such as DDP's buckets, the next may read.
  std::optional<std::int64_t> known_late_bytes_;
  std::size_t next_small_look_ = 0;
  /// No known step is like this one, so its values are fingerprinted.
  bool is_learning_ = false;
  bool has_unverified_reads_ = false;
  bool is_op_distrusted_ = false;
  bool has_evicted_ = false;
};

}  // namespace ebbtide::runtime
