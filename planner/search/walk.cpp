#include "planner/search/walk.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "planner/search/narrowest_cut.h"
#include "planner/stop.h"

namespace ebbtide::planner {
namespace {

// Dropping what a queued replay reads starts another chain inside it, at an exponential cost.
constexpr int kMostNestedChains = 4;
// Near the floor a chain takes a quadratic number of replays. A walk gives up at this much work.
constexpr std::int64_t kLeastWalkWork = 10'000'000;
constexpr std::int64_t kWalkWorkPerOp = 1000;
constexpr std::int64_t kWorkPerRun = 20;

class Walker {
 public:
  Walker(const Outlook& outlook, const EvictionPolicy& policy, const std::vector<Need>& kept_for)
      : outlook_(outlook),
        graph_(outlook.problem.graph),
        policy_(policy),
        inventory_(outlook),
        log_(outlook),
        queue_(outlook, policy, kept_for, inventory_, log_),
        is_queued_(graph_.ops.size()),
        is_with_program_(graph_.values.size()) {}

  WalkResult run() && {
    for (OpId& now = inventory_.now; now < graph_.op_count(); ++now) {
      if (!run_stage(now)) return {.work = inventory_.work, .should_keep = should_keep_};
    }
    is_editable_ = is_editable_ && !log_.has_waited_for_host();
    std::vector<History> histories = std::move(log_).finish();
    if (is_editable_) remove_unused_makings(histories);
    return {std::move(histories), is_editable_, inventory_.work};
  }

 private:
  using Place = Inventory::Place;

  /// These are by-products that the walk kept in case they were asked for.
  void remove_unused_makings(std::vector<History>& histories) const {
    for (History& history : histories) {
      throw_if_stopped(outlook_.stop);
      for (std::size_t index = history.size() - 1; index > 0; --index) {
        if (history[index].makes() && (index + 1 == history.size() || history[index + 1].makes())) {
          history.erase(history.begin() + static_cast<std::ptrdiff_t>(index));
        }
      }
    }
  }

  bool run_stage(OpId now) {
    const Outlook::Agenda& agenda = outlook_.agendas[now];
    for (const ValueId id : agenda.met) give_birth(id);
    if (!prepare(agenda)) return false;
    for (const ValueId id : agenda.released) {
      if (graph_.values[id].overwritten_by == now) release_for_overwrite(id);
    }
    if (!make_room(running_bytes(graph_, now))) return false;

    begin_run(now);
    for (const ValueId id : agenda.asked) {
      log_.note_program_touch(id);
      is_with_program_[id] = true;
      --inventory_[id].wants;
    }
    for (const ValueId id : graph_.ops[now].outputs) give_birth(id);
    for (const ValueId id : agenda.retained) {
      log_.note_program_touch(id);
      inventory_[id].is_retained = false;
      stop_wanting(id);
    }
    for (const ValueId id : agenda.released) release(id);
    for (const ValueId id : agenda.expiring) {
      if (!is_with_program_[id]) expire(id);
    }
    return true;
  }

  /// Leaves what the op asks for pinned on the device, and what it retains there or on the host.
  bool prepare(const Outlook::Agenda& agenda) {
    ValueIds needs = agenda.asked;
    needs.insert(needs.end(), agenda.retained.begin(), agenda.retained.end());
    for (const ValueId id : needs) ++inventory_[id].wants;
    if (!rebuild(needs)) return false;
    for (const ValueId id : agenda.retained) {
      if (!rebuild({id})) return false;
      inventory_[id].is_retained = true;
    }
    return pin_on_device(agenda.asked);
  }

  void give_birth(ValueId id) {
    inventory_.add(id);
    ++inventory_[id].pins;
    is_with_program_[id] = true;
    log_.note_program_touch(id);
  }

  /// A value that is kept past this point is copied, and so takes room beside the op's output.
  void release_for_overwrite(ValueId id) {
    is_with_program_[id] = false;
    log_.note_program_touch(id);
    --inventory_[id].pins;
    const bool is_root = !inventory_[id].can_rebuild;
    const bool is_useless = outlook_.useful_until[id] <= inventory_.now;
    if (is_useless) {
      inventory_.expire(id);
    } else if (is_root ? !is_worth_holding(id) : !queue_.is_kept(id)) {
      inventory_.move(id, Place::kNowhere);
    } else {
      queue_.offer(id);
    }
  }

  void release(ValueId id) {
    const OpId now = inventory_.now;
    const Value& value = graph_.values[id];
    if (value.overwritten_by == now) return;
    is_with_program_[id] = false;
    log_.note_program_touch(id);
    --inventory_[id].pins;
    const bool is_saved = outlook_.needed_until[id] > now;
    // It waits for backward on the host, but does not go there again between two uses by backward.
    const bool must_wait = value.placement == Placement::kHost && value.spans.front().last == now;
    if (outlook_.useful_until[id] <= now) {
      expire(id);
    } else if (is_saved && must_wait && queue_.can_offload(id)) {
      evict({id, Place::kHost});
    } else if (!is_saved && !is_worth_holding(id)) {
      inventory_.move(id, Place::kNowhere);
    } else {
      queue_.offer(id);
    }
  }

  bool is_worth_holding(ValueId id) {
    if (queue_.is_kept(id)) return true;
    return inventory_[id].can_rebuild ? policy_.holds_checkpoints
                                      : policy_.holds_roots || !inventory_.can_abandon(id);
  }

  void expire(ValueId id) {
    if (inventory_[id].place == Place::kHost) log_.note_expiry_on_host(id);
    inventory_.expire(id);
  }

  void stop_wanting(ValueId id) {
    Inventory::Item& item = inventory_[id];
    if (--item.wants == 0 && item.pins == 0 && item.place == Place::kDevice) queue_.offer(id);
  }

  void begin_run(OpId op) {
    throw_if_stopped(outlook_.stop);
    inventory_.work += kWorkPerRun;
    queue_.pass_time(graph_.ops[op].seconds);
    log_.begin_run(inventory_.now, op);
  }

  void evict(const EvictionQueue::Eviction& eviction) {
    if (eviction.to == Place::kHost) {
      log_.note_offload(eviction.value, inventory_.now);
    } else if (inventory_[eviction.value].wants > 0) {
      is_editable_ = false;
    }
    inventory_.move(eviction.value, eviction.to);
  }

  bool make_room(std::int64_t bytes) {
    const std::int64_t most_bytes =
        outlook_.problem.limits.device_bytes - graph_.ops[inventory_.now].background_bytes - bytes;
    while (inventory_.device_bytes() > most_bytes) {
      const auto eviction = queue_.take(nested_chains_ < kMostNestedChains);
      if (!eviction || is_exhausted()) return false;
      evict(*eviction);
    }
    return !is_exhausted();
  }

  [[nodiscard]] bool is_exhausted() const {
    return log_.is_overrun() ||
           inventory_.work > kLeastWalkWork + kWalkWorkPerOp * graph_.op_count();
  }

  /// Values on the host are fetched last, since the fetch comes right before the op that reads.
  /// The caller makes room for them.
  bool pin_on_device(const ValueIds& values) {
    for (const ValueId id : values) ++inventory_[id].pins;
    if (!rebuild(values)) return false;
    for (const ValueId id : values) {
      if (inventory_[id].place == Place::kHost) inventory_.move(id, Place::kDevice);
    }
    return true;
  }

  /// In the order in which they first ran, so that a chain needs no more memory than forward did.
  std::vector<OpId> ops_to_replay(const ValueIds& values) {
    std::vector<OpId> ops;
    const auto add = [&](ValueId id) {
      const OpId op = graph_.values[id].producer;
      if (!inventory_.is_missing(id) || is_queued_[op]) return;
      is_queued_[op] = true;
      ops.push_back(op);
    };
    std::ranges::for_each(values, add);
    // NOLINTNEXTLINE(modernize-loop-convert): the list grows as it is read.
    for (std::size_t next = 0; next < ops.size(); ++next) {
      std::ranges::for_each(graph_.ops[ops[next]].inputs, add);
    }
    for (const OpId op : ops) is_queued_[op] = false;
    inventory_.work += std::ssize(ops);
    std::ranges::sort(ops, stoppable_less(outlook_.stop));
    return ops;
  }

  /// The ops outside the chain that should run with it, in order. Each makes a value that backward
  /// will ask for, from one that the chain writes over. Left for later, it would need the chain
  /// again. Only the end of a long chain has room for such values.
  std::vector<OpId> side_ops_of(const std::vector<OpId>& chain) {
    const auto is_in_chain = [&](OpId op) { return std::ranges::binary_search(chain, op); };
    const auto is_at_hand = [&](OpId op) {
      return std::ranges::all_of(graph_.ops[op].inputs, [&](ValueId id) {
        return graph_.values[id].overwritten_by != op &&
               (inventory_[id].place == Place::kDevice ||
                (inventory_.is_missing(id) && is_in_chain(graph_.values[id].producer)));
      });
    };
    std::vector<OpId> side_ops;
    std::int64_t room_bytes =
        outlook_.problem.limits.device_bytes - graph_.ops[inventory_.now].background_bytes;
    for (auto op = chain.rbegin(); op != chain.rend() && room_bytes > 0; ++op) {
      throw_if_stopped(outlook_.stop);
      room_bytes -= missing_saved_bytes(*op);
      for (const ValueId input : graph_.ops[*op].inputs) {
        if (graph_.values[input].overwritten_by != *op) continue;
        for (const OpId reader : outlook_.readers[input]) {
          if (is_in_chain(reader) || missing_saved_bytes(reader) == 0 || !is_at_hand(reader))
            continue;
          side_ops.push_back(reader);
          room_bytes -= missing_saved_bytes(reader);
        }
      }
    }
    std::ranges::sort(side_ops);
    side_ops.erase(std::unique(side_ops.begin(), side_ops.end()), side_ops.end());
    return side_ops;
  }

  [[nodiscard]] std::int64_t missing_saved_bytes(OpId op) const {
    std::int64_t bytes = 0;
    for (const ValueId id : graph_.ops[op].outputs) {
      if (inventory_.is_missing(id) && outlook_.needed_until[id] >= inventory_.now)
        bytes += graph_.values[id].bytes;
    }
    return bytes;
  }

  /// Replays what it takes to make the missing ones among the values, which must be wanted.
  bool rebuild(const ValueIds& values) {
    const std::vector<OpId> chain = ops_to_replay(values);
    if (chain.empty()) return true;
    const std::vector<OpId> side_ops =
        nested_chains_ == 0 ? side_ops_of(chain) : std::vector<OpId>();
    std::vector<OpId> ops;
    std::ranges::merge(chain, side_ops, std::back_inserter(ops));
    for (const OpId op : ops) {
      for (const ValueId input : graph_.ops[op].inputs) ++inventory_[input].wants;
    }
    ++nested_chains_;
    for (const OpId op : ops) {
      const auto is_awaited = [&](ValueId id) {
        return inventory_.is_missing(id) && inventory_[id].wants > 0;
      };
      const bool runs = std::ranges::any_of(graph_.ops[op].outputs, is_awaited) ||
                        (std::ranges::binary_search(side_ops, op) && missing_saved_bytes(op) > 0);
      if (runs && !replay(op)) {
        note_failure(chain, op, values);
        return false;
      }
      for (const ValueId input : graph_.ops[op].inputs) stop_wanting(input);
    }
    --nested_chains_;
    return true;
  }

  /// The outermost chain has the last word.
  void note_failure(const std::vector<OpId>& chain, OpId failed, const ValueIds& wanted) {
    should_keep_.clear();
    const std::span rest(std::ranges::lower_bound(chain, failed), chain.end());
    for (const ValueId id : narrowest_cut(graph_, rest, wanted))
      should_keep_.push_back({id, inventory_.now});
  }

  /// Whether a replay of `op` may write over this input, and not over a copy of it.
  bool can_consume(ValueId id, OpId op) {
    const Inventory::Item& item = inventory_[id];
    return graph_.values[id].overwritten_by == op && item.can_rebuild && !queue_.is_kept(id) &&
           item.pins == 1 && item.wants == 1;
  }

  bool replay(OpId id) {
    const Op& op = graph_.ops[id];
    if (!pin_on_device(op.inputs)) return false;
    for (const ValueId input : op.inputs) {
      if (can_consume(input, id)) inventory_.move(input, Place::kNowhere);
    }
    if (!make_room(running_bytes(graph_, id))) return false;
    begin_run(id);
    for (const ValueId input : op.inputs) {
      if (!is_with_program_[input]) log_.note_read(input);
      unpin(input);
    }
    for (const ValueId output : op.outputs) {
      if (!inventory_.is_missing(output) || !inventory_[output].can_rebuild ||
          outlook_.useful_until[output] < inventory_.now)
        continue;
      log_.note_remade(output);
      inventory_.move(output, Place::kDevice);
      queue_.offer(output);
    }
    return true;
  }

  void unpin(ValueId id) {
    Inventory::Item& item = inventory_[id];
    // With one want left, stop_wanting is about to offer it.
    if (--item.pins == 0 && item.wants > 1 && item.place == Place::kDevice) queue_.offer(id);
  }

  const Outlook& outlook_;
  const Graph& graph_;
  EvictionPolicy policy_;
  Inventory inventory_;
  WalkLog log_;
  EvictionQueue queue_;
  std::vector<bool> is_queued_;
  std::vector<bool> is_with_program_;
  std::vector<Need> should_keep_;
  int nested_chains_ = 0;
  bool is_editable_ = true;
};

}  // namespace

WalkResult walk(const Outlook& outlook, const EvictionPolicy& policy,
                const std::vector<Need>& kept_for) {
  return Walker(outlook, policy, kept_for).run();
}

}  // namespace ebbtide::planner
