// The state that all copies of a Collectives share.
#pragma once

#include <memory>
#include <mutex>

#include <unisono/collectives.hpp>

#include "api/cliques/placement.hpp"
#include "api/creation.hpp"
#include "net/unix_socket.hpp"

namespace unisono {

struct Collectives::State {
  explicit State(const internal::Registration& chosen) : backend(chosen) {}

  // Null until there is a topology.
  std::shared_ptr<const internal::Placement> placement() const {
    const std::scoped_lock lock(mutex);
    return known_placement;
  }

  // The topology's store, or null.
  std::shared_ptr<Store> store() const {
    const auto known = placement();
    return known ? known->topology().store : nullptr;
  }

  std::vector<DeviceRank> local_ranks(const CliqueKey& key) const;
  std::string rendezvous_name(const CliqueKey& key) const;
  CliqueId default_id(const CliqueKey& key, const Options& options) const;

  const internal::Registration& backend;
  // The source of the ids of cliques whose ranks are all in this process.
  const internal::JoinToken seed = internal::JoinToken::create();
  mutable std::mutex mutex;
  std::shared_ptr<const internal::Placement> known_placement;
};

}  // namespace unisono
