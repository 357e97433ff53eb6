// Reading the ordinary memory of another process, in one copy. That needs the right to trace it, so
// it is only ever a try.
#pragma once

#include "base/call.hpp"
#include "local/layout.hpp"

namespace unisono::internal {

// Fills `to` from `address` in the process that has this seat. If false, `to` holds anything.
bool pull(const Seat& owner, uint64_t address, Bytes to);

}  // namespace unisono::internal
