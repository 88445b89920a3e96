// Every loop whose length grows with the graph polls a stop token, and unwinds once it is set.
#pragma once

#include <exception>
#include <stop_token>

namespace ebbtide::planner {

/// Only a function that was given a stop token throws this. make_plan catches it.
struct Stopped : std::exception {};

inline void throw_if_stopped(const std::stop_token& stop) {
  if (stop.stop_requested()) throw Stopped();
}

/// A comparison by `<` that lets a long sort be stopped.
inline auto stoppable_less(const std::stop_token& stop) {
  return [&stop](const auto& left, const auto& right) {
    throw_if_stopped(stop);
    return left < right;
  };
}

}  // namespace ebbtide::planner
