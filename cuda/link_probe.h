#pragma once

#include "cuda/handles.h"

namespace ebbtide::cuda {

/// The rate of pinned copies in the slower direction, on the current device, or a usual one if
/// there is no memory to measure with. It allocates and waits for the device.
double measure_bytes_per_second(cudaStream_t lane);

}  // namespace ebbtide::cuda
