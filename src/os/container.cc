// Finds this process's control groups, and reads their limits and usage.
#include "os/container.hpp"

#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono::internal {
namespace {

using Folder = std::filesystem::path;

// The folders of the control group that holds `controller`, and of its ancestors. A container may
// see its own group at the mount point, in which case the deeper folders do not exist.
std::vector<Folder> control_groups(const std::string& controller) {
  Folder mount = "/sys/fs/cgroup";
  Folder own;
  std::ifstream table("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(table, id, ':') &&
                                          std::getline(table, controllers, ':') &&
                                          std::getline(table, path);) {
    if (controllers.empty()) own = path;
    if ((',' + controllers + ',').find(',' + controller + ',') == std::string::npos) continue;
    mount /= controller;
    own = path;
    break;
  }
  std::vector<Folder> folders{mount};
  for (const Folder& part : own.relative_path()) folders.push_back(folders.back() / part);
  return folders;
}

// Nothing if the file is missing, or says "max".
std::optional<int64_t> number_in(const Folder& file) {
  int64_t number = 0;
  return std::ifstream(file) >> number ? std::optional(number) : std::nullopt;
}

// The cached files that the kernel would drop before it killed anything.
int64_t reclaimable_bytes(const Folder& group, const std::string& prefix) {
  std::ifstream statistics(group / "memory.stat");
  int64_t sum = 0;
  int64_t bytes = 0;
  for (std::string name; statistics >> name >> bytes;) {
    if (name == prefix + "active_file" || name == prefix + "inactive_file" ||
        name == "slab_reclaimable")
      sum += bytes;
  }
  return sum;
}

// What is left under a limit, or nothing if there is no limit.
std::optional<int64_t> room_under(const Folder& limit_file, const Folder& usage_file) {
  constexpr int64_t kUnlimited = int64_t{1} << 62;  // version 1 has no "max"
  const std::optional<int64_t> limit = number_in(limit_file);
  if (!limit || *limit >= kUnlimited) return std::nullopt;
  return *limit - number_in(usage_file).value_or(0);
}

// How much more `group` may use, or nothing if that is at least `wanted`.
std::optional<int64_t> shortage_in(const Folder& group, int64_t wanted) {
  const auto version_2 = room_under(group / "memory.max", group / "memory.current");
  const auto memory =
      version_2 ? version_2
                : room_under(group / "memory.limit_in_bytes", group / "memory.usage_in_bytes");
  if (!memory || *memory >= wanted) return std::nullopt;

  struct sysinfo machine{};
  sysinfo(&machine);
  const auto free_swap = static_cast<int64_t>(machine.freeswap * machine.mem_unit);
  int64_t room = *memory + free_swap;
  if (const auto swap = room_under(group / "memory.swap.max", group / "memory.swap.current"))
    room = std::min(room, *memory + *swap);
  if (const auto both =
          room_under(group / "memory.memsw.limit_in_bytes", group / "memory.memsw.usage_in_bytes"))
    room = std::min(room, *both);
  room += reclaimable_bytes(group, version_2 ? "" : "total_");
  return room < wanted ? std::optional(std::max<int64_t>(room, 0)) : std::nullopt;
}

}  // namespace

std::optional<CpuQuota> cpu_quota() {
  std::optional<CpuQuota> tightest;
  for (const Folder& group : control_groups("cpu")) {
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      std::ifstream(group / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    struct stat status{};
    if (quota <= 0 || period <= 0 || stat(group.c_str(), &status) != 0) continue;
    if (!tightest || quota / period < tightest->cpus) tightest = {quota / period, status.st_ino};
  }
  return tightest;
}

void require_memory(size_t bytes) {
  // The pages need page tables, and the process must be able to go on afterwards.
  constexpr int64_t kSpare = 4 << 20;
  const auto wanted = static_cast<int64_t>(std::min<size_t>(bytes, size_t{1} << 61));
  for (const Folder& group : control_groups("memory")) {
    if (const auto room = shortage_in(group, wanted + (wanted / 128) + kSpare)) {
      throw Error(Code::out_of_memory,
                  fmt::format("the container has only {} MiB left under its memory limit ({})",
                              *room >> 20, group.string()));
    }
  }
}

}  // namespace unisono::internal
