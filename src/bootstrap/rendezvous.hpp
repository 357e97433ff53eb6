// How ranks come to hold the same CliqueId, and from there a host backend.
#pragma once

#include <memory>

#include <unisono/clique.hpp>
#include <unisono/store.hpp>

#include "core/backend.hpp"

namespace unisono::internal {

// Bad options are told to the other ranks, and then thrown.
std::unique_ptr<Backend> meet_by_id(const CliqueId& id, int rank, int size, const Options& options);
std::unique_ptr<Backend> meet_through(Store& store, int rank, int size, const Options& options);

// The id that `store` has for `key`. The rank 0 of the key, as `rank` says, makes one if there is
// none. It never changes afterwards, so members may ask at any time and any number of times.
CliqueId look_up_id(Store& store, const CliqueKey& key, int rank, const Options& options);

}  // namespace unisono::internal
