// What one rank knows of the ranks of its group, on any transport, and how errors speak of them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <unisono/options.hpp>

#include "core/errors.hpp"
#include "core/wait.hpp"
#include "os/tracer.hpp"
#include "p2p/remote_ranks.hpp"

namespace unisono::internal {

// Thread-safe.
class Roster {
 public:
  const Options& options() const { return options_; }
  // Null unless UNISONO_TRACE is set.
  const Tracer* tracer() const { return tracer_.get(); }

  // Call this before other threads use the Roster.
  void set_remote(RemoteRanks* remote) { remote_ = remote; }
  // Null if the communicator is all on this host.
  RemoteRanks* remote() const { return remote_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  virtual bool is_on_this_host(int rank) const = 0;
  virtual PeerState peer_state(int rank) const = 0;
  virtual Presence presence_of(int rank) const = 0;
  // Whether `rank` has left, has been found dead by an earlier check, or is closing.
  virtual bool is_gone(int rank) const = 0;
  // Looks for the death of `rank`.
  virtual void check_on(int rank) = 0;

  // Publishes `error` and wakes everyone, unless the group has failed already.
  virtual void fail(const Error& error) = 0;
  // The first failure that any rank published. Requires that there is one.
  virtual Error failure() const = 0;

  // The name of the last collective that this rank announced, such as "all_reduce #41".
  std::string current_call() const;

  std::vector<int> ranks_that_are(Presence presence) const;

  std::vector<int> awaited_ranks(int source) const {
    return internal::awaited_ranks(source, rank(), size_);
  }

  // The `peer_lost` error for the ranks among `needed` that are gone. If any are dead, only those
  // are blamed, since the others may have left because of them.
  Error loss(std::string_view call, std::span<const int> needed) const;

  // Returns `timeout`, or a `peer_lost` error if a rank that `timeout` names has died. The death is
  // then the likelier cause.
  Error loss_if_dead(std::string_view call, const Error& timeout) const;

  // Describes the ranks that a wait is missing, for a warning or a time-out. `ranks` must ascend.
  Absence absence(std::string call, std::vector<int> ranks) const;

 protected:
  Roster(int rank, int size, Options options, uint64_t group_id)
      : rank_(rank),
        size_(size),
        options_(std::move(options)),
        tracer_(Tracer::open(options_, group_id, rank)) {}
  ~Roster() = default;

 private:
  // "rank 2's last collective was barrier #40", for the first few of `ranks`.
  std::string describe_last_calls(std::span<const int> ranks) const;

  int rank_;
  int size_;
  RemoteRanks* remote_ = nullptr;
  Options options_;
  std::unique_ptr<Tracer> tracer_;
};

}  // namespace unisono::internal
