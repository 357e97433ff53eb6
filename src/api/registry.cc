// Lists the backends, and finds an available one by name or by platform.
#include "api/registry.hpp"

#include <array>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "cuda/platform.hpp"
#include "host/platform.hpp"

namespace unisono::internal {
namespace {

constexpr std::array kRegistry = {
    Registration{"cuda", "cuda", 2, probe_cuda, build_cuda, allocate_on_gpu},
    Registration{"nccl", "cuda", 1, probe_nccl, build_nccl, allocate_for_nccl},
    Registration{"nvshmem", "cuda", 0, probe_nvshmem, build_nvshmem, allocate_on_gpu,
                 allocate_on_nvshmem, has_nvshmem_started, finalize_nvshmem},
    Registration{"host", "host", 0, probe_host, nullptr, allocate_on_host},
};

[[noreturn]] void reject_unknown(std::span<const Registration> backends, std::string_view kind,
                                 std::string_view text, std::string_view Registration::* field) {
  std::set<std::string_view> known;
  for (const Registration& backend : backends) known.insert(backend.*field);
  reject("there is no {} '{}'. This build has: {}", kind, text, fmt::join(known, ", "));
}

// Returns why `backend` cannot run here, or an empty string if it can.
std::string obstacle_to(const Registration& backend) {
  const auto error = caught(backend.probe);
  return error ? fmt::format("the backend {} is not available: {}", backend.name, error->what())
               : "";
}

}  // namespace

int Registration::resolve_device(int device) const {
  return device != current_device ? device : build_on != nullptr ? current_gpu() : device;
}

std::span<const Registration> registry() { return kRegistry; }

const Registration& find_backend(std::span<const Registration> backends, std::string_view name) {
  for (const Registration& backend : backends) {
    if (backend.name != lowercase(trim(name))) continue;
    const std::string obstacle = obstacle_to(backend);
    if (!obstacle.empty()) throw Error(Code::unsupported, obstacle);
    return backend;
  }
  reject_unknown(backends, "backend", name, &Registration::name);
}

const Registration& default_backend(std::span<const Registration> backends,
                                    std::string_view platform) {
  std::vector<std::string> obstacles;
  for (const Registration& backend : backends) {
    if (backend.platform != lowercase(trim(platform))) continue;
    if (obstacles.emplace_back(obstacle_to(backend)).empty()) return backend;
  }
  if (obstacles.empty()) reject_unknown(backends, "platform", platform, &Registration::platform);
  throw Error(Code::unsupported, fmt::format("{}", fmt::join(obstacles, "; ")));
}

const Registration& backend_named(std::string_view name) {
  return name.empty() ? default_backend(registry(), "host") : find_backend(registry(), name);
}

}  // namespace unisono::internal
