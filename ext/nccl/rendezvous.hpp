// How the ranks that hold an ncclUniqueId find each other.
//
// NCCL's id has a random number and the address of its root, and then only zeros. The process that
// makes an id serves a store at that address too, and writes the port into the zeros. NCCL hashes
// them, and otherwise ignores them.
#pragma once

#include <unisono/error.hpp>
#include <unisono/store.hpp>

#include "layer.hpp"

namespace unisono::nccl {

// Both throw the reason if they cannot.
void add_store_to(ncclUniqueId& id);
std::shared_ptr<Store> store_in(const ncclUniqueId& id);

}  // namespace unisono::nccl
