// The launcher's PMIx server as a store.
#pragma once

#include <memory>

#include <unisono/store.hpp>

namespace unisono::internal {

// Good only for connect_through_store(), by a job that spans hosts. `rank` is this process's rank
// in the group.
std::shared_ptr<Store> pmix_store(int rank);

}  // namespace unisono::internal
