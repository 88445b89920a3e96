// What `ebbtide check` and the tests ask of the runtime's inside. It is no part of the interface.
#pragma once

#include <string_view>

namespace ebbtide::torch_ext {

/// These two are of this thread's open step, and throw c10::Error if there is none. The first
/// evicts all that can go, whatever the budget.
void evict_all();
bool is_step_watched();

/// Takes an ATen op's name without "aten::".
bool is_in_replay_table(std::string_view name);

}  // namespace ebbtide::torch_ext
