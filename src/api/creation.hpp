// Making the communicators of one group that live in this process.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include <unisono/collectives.hpp>

#include "api/registry.hpp"

namespace unisono::internal {

// Connects one rank to those of other processes, waiting as the options say.
using Meeting = std::function<std::unique_ptr<Backend>(int rank, const Options&)>;

// Meets by the id that `find_id` gives. The first rank to need it asks, for all.
Meeting meeting_by(std::function<CliqueId(const Options&)> find_id, int size);

// Whether creation waits for the other processes.
enum class Creation : bool { deferred, blocking };

// If `ranks` are the whole group, there is no meeting.
std::vector<Communicator> create_ranks(const Registration& backend, int size,
                                       std::span<const DeviceRank> ranks, const Meeting& meeting,
                                       const Options& options, Creation creation);

}  // namespace unisono::internal
