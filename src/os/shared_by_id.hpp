// A per-process registry of shared objects, keyed by id.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "core/token.hpp"
#include "os/process.hpp"

namespace unisono::internal {

template <class T>
struct LiveObjects {
  std::mutex mutex;
  std::map<Token, std::weak_ptr<T>> by_id;
  size_t next_sweep = 0;  // the size at which dead entries are next removed
};

// Returns this process's live T with this id, or else registers and returns what `make` creates.
// Ranks in one process use it to share a single mapping of the same memory.
template <class T, class Make>
std::shared_ptr<T> shared_by_id(const Token& id, const Make& make) {
  auto& live = per_process<LiveObjects<T>>();
  const std::scoped_lock lock(live.mutex);
  if (live.by_id.size() >= live.next_sweep) {
    std::erase_if(live.by_id, [](const auto& entry) { return entry.second.expired(); });
    live.next_sweep = 2 * live.by_id.size();
  }
  std::shared_ptr<T> object = live.by_id[id].lock();
  if (!object) live.by_id[id] = object = make();
  return object;
}

}  // namespace unisono::internal
