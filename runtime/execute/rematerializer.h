#pragma once

#include <vector>

#include "runtime/execute/budget_keeper.h"

namespace ebbtide::runtime {

/// The half of the online policy that brings values back to the device, making room as it goes.
/// Each function may throw OverBudget, or std::runtime_error for a value that has been lost.
class Rematerializer {
 public:
  Rematerializer(Device& device, Residency& residency, WriteGuard& guard, Evictor& evictor,
                 BudgetKeeper& keeper)
      : device_(device), residency_(residency), guard_(guard), evictor_(evictor), keeper_(keeper) {}

  /// Puts the value on the device, ready to read. It must be needed (Value::is_needed).
  void materialize(Value& value);
  /// Runs one recipe, getting first whatever inputs are missing. Outputs that nothing wants are
  /// freed at once.
  void replay(Recipe& recipe, bool may_consume_input);
  /// Runs a new recipe once more, and returns whether it gave the bits that its outputs have.
  bool passes_trial(Recipe& recipe);
  /// Starts the copy of a value that is on the host only.
  void fetch(Value& value);

 private:
  using Pins = boost::container::small_vector<Pin, 6>;

  void pin_inputs(Recipe& recipe, Pins& pins);
  BufferPtr copy_of(Value& value);
  std::vector<Recipe*> missing_recipes(Value& value);
  void cache_shared_inputs(const Recipe& recipe, const std::vector<Recipe*>& chain);

  Device& device_;
  Residency& residency_;
  WriteGuard& guard_;
  Evictor& evictor_;
  BudgetKeeper& keeper_;
};

}  // namespace ebbtide::runtime
