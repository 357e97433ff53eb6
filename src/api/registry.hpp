// The table of the backends in this build.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/backend.hpp"

namespace unisono::internal {

struct Registration {
  // The ordinal that `device`, which may be current_device, stands for on this thread.
  int resolve_device(int device) const;

  std::string_view name;
  std::string_view platform;
  int priority;

  // Describes what the backend offers on this machine, or throws the reason that it cannot run.
  std::string (*probe)();

  // Builds the backend on top of a connected host backend, which serves as its control plane. All
  // ranks must call it. Null for the host backend itself.
  std::unique_ptr<Backend> (*build_on)(std::unique_ptr<Backend> host, const Options& options);

  std::shared_ptr<void> (*allocate)(size_t bytes, int device);

  // These three implement the Collectives methods for process-wide state, and are null for a
  // backend that keeps none.
  std::unique_ptr<Allocation> (*allocate_symmetric)(Backend& host, const Options& options,
                                                    size_t bytes) = nullptr;
  bool (*has_started)() = nullptr;
  void (*finalize)(Millis timeout) = nullptr;
};

// All backends, sorted by platform and then by falling priority.
std::span<const Registration> registry();

// Both throw `invalid_argument` for an unknown name, and `unsupported` if nothing is available.
const Registration& find_backend(std::span<const Registration> backends, std::string_view name);
const Registration& default_backend(std::span<const Registration> backends,
                                    std::string_view platform);

// find_backend() in the registry, where the empty name stands for the default on the host.
const Registration& backend_named(std::string_view name);

}  // namespace unisono::internal
