// One rank's place in a segment: who else is there, who has gone, and whether the group has failed.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <unisono/options.hpp>
#include <unisono/transfer.hpp>

#include "core/call.hpp"
#include "core/wait.hpp"
#include "shm/lifeline.hpp"
#include "shm/remote_ranks.hpp"
#include "shm/segment.hpp"

namespace unisono::internal {

// The segment may hold only some ranks of a communicator. So `rank` and `size` count its seats, and
// `number` and `ranks` the communicator's ranks, which are what all errors and lookups speak of.
// Thread-safe.
class Member {
 public:
  // Takes the seat of `rank`, and leaves it on destruction.
  Member(std::shared_ptr<Segment> segment, int rank, Options options);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  int local_rank() const { return local_rank_; }
  int local_size() const { return segment_->size(); }
  Segment& segment() const { return *segment_; }
  const Options& options() const { return options_; }
  RankState& state() const { return state_; }

  // Before other threads use this. `numbers` are those of the seats, and ascend.
  void become_part_of(int ranks, std::vector<int> numbers);
  void set_remote(RemoteRanks* remote) { remote_ = remote; }
  // Null if the communicator is all on this host.
  RemoteRanks* remote() const { return remote_; }
  int rank() const { return rank_of(local_rank_); }
  int size() const { return size_; }
  int rank_of(int seat) const { return ranks_.empty() ? seat : ranks_[seat]; }
  std::optional<int> local_rank_of(int rank) const;
  PeerState peer_state(int rank) const;

  // As `await`, while it keeps the network going.
  template <class Ready, class Patrol>
  void wait(Doorbell& bell, const Ready& ready, const Patrol& patrol) const {
    if (remote_ != nullptr) return wait_with_network(bell, ready, patrol);
    await(bell, spin_, ready, patrol);
  }

  // "all_reduce #41": the last that this rank announced.
  std::string current_call() const;

  // Says that all ranks have joined. In a handshake, rank 0 is the first to.
  void seal();
  bool sealed() const { return header_.sealed != 0; }

  // Once all ranks have joined, and before other threads use this: works out the next two.
  void inspect_peers() noexcept;
  bool in_one_process() const { return in_one_process_; }
  Spin spin() const { return spin_; }

  bool shares_process_with(int seat) const;

  bool failed() const { return header_.first_to_fail.load() != 0; }

  // The first failure that any rank published. Only if failed().
  Error failure() const {
    return remote_ != nullptr ? remote_->agreed_failure() : first_failure_here();
  }
  Error first_failure_here() const;

  void throw_if_failed() const {
    if (failed()) [[unlikely]] {
      throw failure();
    }
  }

  // Publishes `error` and wakes everyone, unless the group has failed already.
  void fail(const Error& error);

  // Fails the group if Options::interrupted says so.
  void poll_interrupt();

  // Looks for ranks that have died.
  void check_lifelines();
  void check_on(int rank);

  // The same, unless another rank has done it since we last asked. Waiters share the work that way.
  void check_lifelines_in_turn();

  // Whether `rank` has left, or a check_lifelines has found it dead.
  bool is_gone(int rank) const;

  std::vector<int> ranks_that_are(Presence presence) const;

  std::vector<int> ranks_behind(int source) const {
    return internal::ranks_behind(source, rank(), size_);
  }

  // `peer_lost`, for the ranks among `needed` that are gone. The dead take the blame if there are
  // any, since others may have left because of them.
  Error loss(std::string_view call, std::span<const int> needed) const;

  // `timeout`, unless a rank that it names has died, which is then the likelier cause.
  Error loss_if_dead(std::string_view call, const Error& timeout) const;

  // `ranks` are ascending.
  Absence absence(std::string call, std::vector<int> ranks) const;

  void announce(Collective collective, uint64_t number) {
    // Relaxed: it only ever feeds a message.
    state().last_call.store((number << 8) + static_cast<uint64_t>(collective),
                            std::memory_order_relaxed);
  }

  // For `unisono inspect`. A wait that goes to sleep calls the first if it may be a collective's,
  // and the second if it holds up one of the user's threads for a message or signal.
  void note_delay() const;
  void note_block(std::atomic<uint32_t>& cause, int source) const;

 private:
  // "rank 2's last collective was barrier #40", for the first few of `ranks`.
  std::string whereabouts(std::span<const int> ranks) const;

  Presence presence_of(int rank) const;
  void check_lifeline(int seat);
  void wait_with_network(Doorbell& bell, FunctionRef<bool()> ready,
                         FunctionRef<void()> patrol) const;
  void ring_all() const;

  std::shared_ptr<Segment> segment_;
  Header& header_;
  RankState& state_;
  int local_rank_;
  int size_;
  std::vector<int> ranks_;
  RemoteRanks* remote_ = nullptr;
  Options options_;
  bool in_one_process_ = true;
  Spin spin_ = Spin::no;
  std::mutex failure_mutex_;
  std::atomic<uint64_t> checks_seen_{0};
  std::optional<Lifeline> lifeline_;
};

}  // namespace unisono::internal
