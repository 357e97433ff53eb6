// Connecting: how ranks find the bootstrap root. They are given its id, or read that from a store.
//
// A rank with a refusal tells it to the other ranks, and then throws it.
#pragma once

#include <memory>

#include <unisono/clique.hpp>
#include <unisono/store.hpp>

#include "bootstrap/attempt.hpp"
#include "core/backend.hpp"

namespace unisono::internal {

std::unique_ptr<Backend> connect_by_id(const CliqueId& id, Attempt& attempt);

// Uses the store only in these ways, on which <unisono/mpi.hpp> relies:
//
// - Rank 0 sets one key to its id, and the others get that key until they reach it.
// - A rank that cannot reach rank 0's host sets a second key, which only rank 0 gets. Rank 0 then
//   listens on TCP too, and sets the first key once more. Until then nothing listens on the
//   network.
std::unique_ptr<Backend> connect_through_store(Store& store, Attempt& attempt);

// The id that `store` has for `key`. The key's rank 0 makes one if there is none. It never changes
// afterwards, so members may ask at any time and any number of times.
CliqueId look_up_id(Store& store, const CliqueKey& key, Attempt& attempt);

}  // namespace unisono::internal
