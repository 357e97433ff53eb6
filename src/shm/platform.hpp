// What the host offers without a group. Both are as in Registration.
#pragma once

#include <memory>
#include <string>

namespace unisono::internal {

std::string probe_host();
std::shared_ptr<void> allocate_on_host(size_t bytes, int device);

}  // namespace unisono::internal
