// The backends that this build has.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/backend.hpp"

namespace unisono::internal {

struct Registration {
  std::string_view name;
  std::string_view platform;
  int priority;

  // Returns what it offers on this machine, or throws why it cannot run.
  std::string (*probe)();

  // A collective that makes it from a connected host backend, its control plane. Null for that one.
  std::unique_ptr<Backend> (*build_on)(std::unique_ptr<Backend> host, const Options& options);

  std::shared_ptr<void> (*allocate)(size_t bytes, int device);

  // These are null if it keeps nothing for the whole process. See Collectives.
  std::unique_ptr<Allocation> (*allocate_symmetric)(Backend& host, const Options& options,
                                                    size_t bytes) = nullptr;
  bool (*has_started)() = nullptr;
  void (*finalize)(Millis timeout) = nullptr;
};

// By platform, and then by falling priority.
std::span<const Registration> registry();

// Both throw `invalid_argument` for an unknown name, and `unsupported` if nothing is available.
const Registration& find_backend(std::span<const Registration> backends, std::string_view name);
const Registration& default_backend(std::span<const Registration> backends,
                                    std::string_view platform);

}  // namespace unisono::internal
