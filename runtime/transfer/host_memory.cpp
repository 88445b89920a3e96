#include "runtime/transfer/host_memory.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>

namespace ebbtide::runtime {
namespace {

namespace fs = std::filesystem;

/// The number after `key` on some line; with no key, the number that the file starts with.
std::optional<std::int64_t> read_number(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::int64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) {
      return number;
    }
  }
  return std::nullopt;
}

struct CgroupFiles {
  const char* mount;
  /// Null where there is no second one. Past memory.high the kernel throttles the whole group.
  std::array<const char*, 2> limits;
  const char* usage;
  /// The page cache, which the kernel gives up before it enforces a limit.
  std::array<const char*, 2> reclaimable_keys;
};

constexpr CgroupFiles kVersion1{"sys/fs/cgroup/memory",
                                {"memory.limit_in_bytes", nullptr},
                                "memory.usage_in_bytes",
                                {"total_inactive_file ", "total_active_file "}};
constexpr CgroupFiles kVersion2{"sys/fs/cgroup",
                                {"memory.max", "memory.high"},
                                "memory.current",
                                {"inactive_file ", "active_file "}};

std::int64_t unreclaimable_bytes(const fs::path& folder, const CgroupFiles& files) {
  std::int64_t bytes = read_number(folder / files.usage).value_or(0);
  for (const char* key : files.reclaimable_keys) {
    bytes -= read_number(folder / "memory.stat", key).value_or(0);
  }
  return std::max<std::int64_t>(bytes, 0);
}

/// A limit on any ancestor binds too.
void apply_limits(const fs::path& root, const CgroupFiles& files, fs::path group,
                  HostMemory& memory) {
  for (;; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group;
    for (const char* name : files.limits) {
      const auto limit = name == nullptr ? std::nullopt : read_number(folder / name);
      if (!limit) continue;
      memory.total_bytes = std::min(memory.total_bytes, *limit);
      memory.available_bytes = std::clamp<std::int64_t>(*limit - unreclaimable_bytes(folder, files),
                                                        0, memory.available_bytes);
    }
    if (group.empty()) return;
  }
}

/// The number above zero that the variable starts with. Slurm writes "4(x2)".
std::optional<std::int64_t> read_count(const char* variable) {
  const char* text = std::getenv(variable);
  std::int64_t count = 0;
  if (text != nullptr && std::istringstream(text) >> count && count > 0) return count;
  return std::nullopt;
}

}  // namespace

std::int64_t ranks_on_host(std::int64_t device_count) {
  for (const char* variable :
       {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"}) {
    if (const auto count = read_count(variable)) return *count;
  }
  // One Slurm task may start several ranks, or be one of them.
  const std::int64_t own_ranks = std::min(read_count("WORLD_SIZE").value_or(1), device_count);
  return std::max(own_ranks, read_count("SLURM_STEP_TASKS_PER_NODE").value_or(1));
}

HostMemory read_host_memory(const fs::path& root) {
  const auto total_kib = read_number(root / "proc/meminfo", "MemTotal:");
  const auto available_kib = read_number(root / "proc/meminfo", "MemAvailable:");
  if (!total_kib || !available_kib) {
    throw std::runtime_error("cannot read /proc/meminfo: give budget and host_budget in bytes");
  }
  HostMemory memory{*total_kib * 1024, *available_kib * 1024};
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "id:controllers:path"; version 2 names no controller.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (controllers.empty() || controllers.find("memory") != std::string::npos) {
      apply_limits(root, controllers.empty() ? kVersion2 : kVersion1,
                   fs::path(path).relative_path(), memory);
    }
  }
  return memory;
}

}  // namespace ebbtide::runtime
