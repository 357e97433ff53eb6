// Connecting: how ranks find the bootstrap root. They are given its id, or read that from a store.
//
// A rank with a refusal tells it to the other ranks, and then throws it.
#pragma once

#include <memory>

#include <unisono/clique.hpp>
#include <unisono/store.hpp>

#include "bootstrap/attempt.hpp"
#include "bootstrap/job_key.hpp"
#include "core/backend.hpp"

namespace unisono::internal {

std::unique_ptr<Backend> connect_by_id(const CliqueId& id, Attempt& attempt);

// Uses the store only in these ways, on which <unisono/mpi.hpp> relies:
//
// - Rank 0 sets a request key to the empty text, and then the root key to its id. The others get
//   the root key until they reach rank 0.
// - A rank that cannot reach rank 0's host gets and sets the request key. Rank 0 then listens on
//   TCP too, and sets the root key once more. Until then nothing listens on the network.
// - Rank 0 gets both keys now and then. If the root key has another id, that may be a second
//   rank 0, and the two then write to each other's request keys.
std::unique_ptr<Backend> connect_through_store(Store& store, const JobKey& key, Attempt& attempt);

// The id that `store` has for `key`. The key's rank 0 makes one if there is none. It never changes
// afterwards, so members may ask at any time and any number of times.
CliqueId look_up_id(Store& store, const CliqueKey& key, Attempt& attempt);

}  // namespace unisono::internal
