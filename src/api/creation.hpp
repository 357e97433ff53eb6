// Creates the communicators for those ranks of a group that live in this process.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <unisono/collectives.hpp>

#include "api/registry.hpp"

namespace unisono::internal {

// Builds `backend` on top of a connected host backend. All ranks must call it.
std::unique_ptr<Backend> build(const Registration& backend, std::unique_ptr<Backend> host,
                               const Options& options);

// The store of `unisono run`, or of UNISONO_STORE. Throws `unsupported` if the job has none.
std::shared_ptr<Store> open_job_store();

// How ranks find those of other processes.
struct Rendezvous {
  // Identifies the store or clique id. A rank's set-ups with the same name run in order.
  std::string name;

  // Connects one rank, with the time-out and interrupt check of the options.
  std::function<std::unique_ptr<Backend>(int rank, const Options&)> connect;
};

// A rendezvous through a store that all `size` ranks share.
Rendezvous rendezvous_by_store(std::shared_ptr<Store> store, int size);

// A rendezvous through the clique id that `find_id` returns. The first local rank that needs the id
// calls `find_id`, and the others share the result. With a `store`, the ranks may be on several
// hosts.
Rendezvous rendezvous_by_id(std::string name, std::function<CliqueId(const Options&)> find_id,
                            int size, std::shared_ptr<Store> store);

// `blocking` waits for the other processes, and `deferred` connects in the background. `joint` is
// like `deferred`, for a caller that ends all of these ranks before it creates any of them again.
enum class Creation : uint8_t { blocking, deferred, joint };

inline Creation creation_of(const Options& options) {
  return options.blocking_creation ? Creation::blocking : Creation::deferred;
}

// The communicator of one rank, on Options::device.
Communicator create_rank(const Registration& backend, int rank, int size,
                         const Rendezvous& rendezvous, const Options& options, Creation creation);

// Returns one communicator for each of `ranks`. If they are the whole group, `rendezvous` is not
// used.
std::vector<Communicator> create_ranks(const Registration& backend, int size,
                                       std::span<const DeviceRank> ranks,
                                       const Rendezvous& rendezvous, const Options& options,
                                       Creation creation);

}  // namespace unisono::internal
