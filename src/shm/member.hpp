// One rank's membership of its group: which ranks are present or gone, and whether the group has
// failed.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <unisono/options.hpp>

#include "core/call.hpp"
#include "core/wait.hpp"
#include "p2p/roster.hpp"
#include "shm/cpu_share.hpp"
#include "shm/lifeline.hpp"
#include "shm/segment.hpp"
#include "shm/symmetric/heap.hpp"

namespace unisono::internal {

// A rank's position in its communicator.
struct GroupPosition {
  int rank = 0;
  int size = 1;
  // The ranks on the same host, ascending. May be left empty if all ranks are on that host.
  std::vector<int> host_ranks = {};
  // The same on all hosts, and different for each group. It is no secret.
  uint64_t group_id = 0;
};

// A segment holds the ranks of one host, and a "local rank" is an index among them. A plain "rank"
// is a rank of the communicator, and errors always name those. Thread-safe.
class Member final : public Roster {
 public:
  // Marks the rank as joined, and on destruction as left.
  Member(std::shared_ptr<Segment> segment, GroupPosition position, Options options);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  int local_rank() const { return local_rank_; }
  int local_size() const { return segment_->size(); }
  Segment& segment() const { return *segment_; }
  Heap& heap() const { return heap_; }
  RankState& state() const { return state_; }
  Activity& activity() const { return state_.activity; }

  int rank_of(int local) const { return ranks_.empty() ? local : ranks_[local]; }
  // Returns nothing for a rank on another host.
  std::optional<int> local_rank_of(int rank) const;
  bool is_on_this_host(int rank) const override { return local_rank_of(rank).has_value(); }
  PeerState peer_state(int rank) const override;
  Presence presence_of(int rank) const override;

  // Returns once `ready()` is true or the group has failed. This is a SupervisedWait that also
  // checks the lifelines and drives the network. A time-out, an interrupt or an error from
  // `check_peers` is not thrown: it fails the group.
  template <class Ready, class CheckPeers, class Describe>
  void wait(Doorbell& bell, Millis timeout, const Ready& ready, const CheckPeers& check_peers,
            const Describe& describe) {
    const auto is_over = [&] { return ready() || failed(); };
    if (remote() == nullptr && spin_.spin_briefly(is_over)) return;
    wait_slowly(bell, timeout, is_over, check_peers, describe);
  }

  template <class Ready>
  bool spin_briefly(const Ready& ready) const {
    return spin_.spin_briefly(ready);
  }

  // Runs the checks that wait() makes before a sleep, except the deadline's, for a caller that is
  // too busy to sleep.
  void supervise_now(FunctionRef<void()> check_peers);

  // Call this once all ranks of the host have joined, and before other threads use the Member.
  void start() noexcept;
  // How many cores this rank has to itself. Valid after start().
  int own_cores() const { return cpu_share_.own_cores(); }
  bool in_one_process() const { return in_one_process_; }

  bool shares_process_with(int local) const;

  bool failed() const { return header_.first_to_fail.load() != 0; }

  // Once this or fail() has returned, no other rank can change this rank's symmetric arrays.
  Error failure() const override;
  Error first_failure_here() const;

  [[gnu::always_inline]] void throw_if_failed() const {
    if (failed()) [[unlikely]] {
      throw failure();
    }
  }

  void fail(const Error& error) override;

  // Looks for deaths among the ranks of this host.
  void check_lifelines();
  void check_on(int rank) override;

  // Calls check_lifelines(), unless another rank has taken a turn since this rank's last call.
  // Waiting ranks share the work that way.
  void check_lifelines_in_turn();

  bool is_gone(int rank) const override;

  void announce(Collective collective, uint64_t number) {
    // Relaxed: the value guards no memory, and only goes into messages.
    state().last_call.store((number << 8) + static_cast<uint64_t>(collective),
                            std::memory_order_relaxed);
  }

 private:
  void publish_names(uint64_t group_id) const;
  void check_lifeline(int local);
  void wait_slowly(Doorbell& bell, Millis timeout, FunctionRef<bool()> is_over,
                   FunctionRef<void()> check_peers, SupervisedWait::Describe describe);
  void shut_peers_out() const;
  void note_delay() const;
  void ring_all() const;

  std::shared_ptr<Segment> segment_;
  Header& header_;
  std::vector<int> ranks_;  // by local rank; empty if the two are the same
  int local_rank_;
  RankState& state_;
  bool in_one_process_ = true;
  SpinPolicy spin_;
  CpuShare cpu_share_;
  mutable Heap heap_;
  std::mutex failure_mutex_;
  std::atomic<uint64_t> checks_seen_{0};
  std::optional<Lifeline> lifeline_;
};

}  // namespace unisono::internal
