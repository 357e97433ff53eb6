#pragma once

#include "bootstrap/root.hpp"

namespace unisono::internal {

// Forms the group of the ranks that are in `hall`, on however many hosts they turn out to be.
std::unique_ptr<Backend> assemble(Attempt& attempt, Hall& hall);

}  // namespace unisono::internal
