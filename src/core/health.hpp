// Who is in a group, who has gone, and whether the group has failed.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <unisono/error.hpp>

namespace unisono::internal {

// A rank moves through these in order, and ends in one of the last two.
enum class Presence : uint32_t { absent, joined, left, dead };

// What is known of a group, without asking anyone.
struct GroupStatus {
  std::optional<Error> failure = {};  // the one that has been published
  std::vector<int> gone = {};         // they may well have finished their work
  bool spans_hosts = false;
};

// How many collectives a rank has put on GPU streams, and the last that a stream has passed.
struct StreamProgress {
  uint64_t enqueued = 0;
  uint64_t finished = 0;
};

// Thread-safe.
class GroupHealth {
 public:
  // Fails the communicator on all ranks, unless it has failed already.
  virtual void fail(const Error& error) = 0;

  // The published failure, at next to no cost.
  virtual std::optional<Error> failure() = 0;
  // Communicator::health: that failure, or else the death of a rank that no call has needed yet.
  virtual std::optional<Error> check() = 0;
  virtual GroupStatus status() = 0;

  // How a GPU backend finds the rank that holds up a stream. A rank on another host is unknown.
  virtual void publish(StreamProgress /*own*/) {}
  virtual std::optional<StreamProgress> progress_of(int /*rank*/) { return std::nullopt; }

 protected:
  ~GroupHealth() = default;
};

}  // namespace unisono::internal
