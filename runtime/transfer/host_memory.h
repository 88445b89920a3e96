#pragma once

#include <cstdint>
#include <filesystem>

namespace ebbtide::runtime {

struct HostMemory {
  std::int64_t total_bytes = 0;
  std::int64_t available_bytes = 0;
};

/// The RAM that this process may use: the machine's, or less under a cgroup limit (v1 or v2).
/// `root` is where /proc and /sys are found. Throws std::runtime_error without /proc/meminfo.
HostMemory read_host_memory(const std::filesystem::path& root = "/");

/// How many processes of this job share the host, going by what launchers put in the environment.
/// Where they give only the job's size, it takes one process for each of `device_count`.
std::int64_t ranks_on_host(std::int64_t device_count);

}  // namespace ebbtide::runtime
