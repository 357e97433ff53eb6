// The host backend's `probe` and `allocate` functions, which need no group. See Registration in
// api/registry.hpp.
#pragma once

#include <memory>
#include <string>

namespace unisono::internal {

std::string probe_host();
std::shared_ptr<void> allocate_on_host(size_t bytes, int device);

}  // namespace unisono::internal
