#pragma once

#include <cstdint>

namespace ebbtide::planner {

/// The runtime runs a large op whose rows are independent a few rows at a time, which cuts its
/// workspace to match. Returns `rows` for an op that is too small for that to matter.
constexpr std::int64_t rows_per_slice(std::int64_t rows, std::int64_t output_bytes) {
  constexpr std::int64_t kSmallestSlicedBytes = std::int64_t{32} << 20;
  constexpr std::int64_t kSlices = 8;
  return output_bytes < kSmallestSlicedBytes ? rows : (rows + kSlices - 1) / kSlices;
}

}  // namespace ebbtide::planner
