// Making the communicators of one group that live in this process.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <unisono/collectives.hpp>

#include "api/registry.hpp"

namespace unisono::internal {

// How ranks find those of other processes.
struct Rendezvous {
  // Names the store or id at which they meet.
  std::string name;

  // Connects one rank, waiting as the options say.
  std::function<std::unique_ptr<Backend>(int rank, const Options&)> connect;
};

// Meets by the id that `find_id` gives. The first rank to need it asks, for all. With a `store`,
// the ranks may be on several hosts.
Rendezvous rendezvous_by_id(std::string name, std::function<CliqueId(const Options&)> find_id,
                            int size, std::shared_ptr<Store> store);

// Whether creation waits for the other processes. `joint` does not, and is for a caller that ends
// all of these ranks before it creates any of them again.
enum class Creation : uint8_t { blocking, deferred, joint };

// If `ranks` are the whole group, there is no rendezvous.
std::vector<Communicator> create_ranks(const Registration& backend, int size,
                                       std::span<const DeviceRank> ranks,
                                       const Rendezvous& rendezvous, const Options& options,
                                       Creation creation);

}  // namespace unisono::internal
