// The public Clique and CliqueCache. The cache creates a clique at first use, and replaces one that
// has failed.
#include <map>
#include <mutex>

#include <unisono/clique_cache.hpp>

#include "api/access.hpp"
#include "api/cliques/collectives.hpp"
#include "api/options.hpp"

namespace unisono {

using namespace internal;

Communicator& Clique::communicator(DeviceId device) {
  const std::optional<int> rank = key_.rank_of(device);
  for (Communicator& candidate : communicators_) {
    if (candidate && candidate.rank() == rank) return candidate;
  }
  reject("device {} is no local member of the clique of {}", device, key_.to_string());
}

Health Clique::health() const {
  for (const Communicator& each : communicators_) {
    if (!each) return {Error(Code::aborted, "a communicator was moved out of its clique")};
    if (Health health = each.health(); !health) return health;
  }
  return {};
}

struct CliqueCache::State {
  std::shared_ptr<Clique> create(const CliqueKey& key) const {
    const auto& shared = Access::state(collectives);
    const auto find_id = [shared, key, callback = clique_id](const Options& own) {
      return callback ? callback(key) : shared->default_id(key, own);
    };
    return std::make_shared<Clique>(
        key, create_ranks(shared->backend, key.size(), shared->local_ranks(key),
                          rendezvous_by_id(shared->rendezvous_name(key), find_id, key.size(),
                                           Access::state(collectives)->store()),
                          options, Creation::joint));
  }

  Collectives collectives;
  Options options;
  CliqueIdCallback clique_id;
  ForkGuard guard = {};
  std::mutex mutex = {};
  std::map<CliqueKey, std::shared_ptr<Clique>> cliques = {};
};

CliqueCache::CliqueCache(const Collectives& collectives, const Options& options,
                         CliqueIdCallback clique_id)
    : state_(std::make_unique<State>(collectives, options, std::move(clique_id))) {
  Options resolved;
  if (const auto refusal = resolve_options(options, resolved)) throw Error(*refusal);
}

CliqueCache::~CliqueCache() = default;

std::shared_ptr<Clique> CliqueCache::acquire(const CliqueKey& key) {
  state_->guard.throw_if_inherited();
  // Declared before the lock, so that it is destroyed after the lock is released. Destroying a
  // clique waits for its callbacks, and those may call acquire().
  std::shared_ptr<Clique> failed;
  const std::scoped_lock lock(state_->mutex);
  if (const auto found = state_->cliques.find(key); found != state_->cliques.end()) {
    const Health health = found->second->health();
    if (health) return found->second;
    failed = std::move(state_->cliques.extract(found).mapped());
    // A peer's death does not by itself end pending calls, and a pending set-up would block the new
    // clique's. So fail every local rank.
    for (const Communicator& comm : failed->communicators()) {
      if (comm) Access::engine(comm).backend().health().fail(*health.error);
    }
  }
  return state_->cliques.emplace(key, state_->create(key)).first->second;
}

}  // namespace unisono
