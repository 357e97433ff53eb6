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
#include "os/container.hpp"
#include "os/tracer.hpp"
#include "p2p/remote_ranks.hpp"
#include "shm/lifeline.hpp"
#include "shm/segment.hpp"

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
class Member {
 public:
  // Marks the rank as joined, and on destruction as left.
  Member(std::shared_ptr<Segment> segment, GroupPosition position, Options options);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  int local_rank() const { return local_rank_; }
  int local_size() const { return segment_->size(); }
  Segment& segment() const { return *segment_; }
  const Options& options() const { return options_; }
  RankState& state() const { return state_; }
  Activity& activity() const { return state_.activity; }
  // Null unless UNISONO_TRACE is set.
  const Tracer* tracer() const { return tracer_.get(); }

  // Call this before other threads use the Member.
  void set_remote(RemoteRanks* remote) { remote_ = remote; }
  // Null if the communicator is all on this host.
  RemoteRanks* remote() const { return remote_; }
  int rank() const { return rank_of(local_rank_); }
  int size() const { return size_; }
  int rank_of(int local) const { return ranks_.empty() ? local : ranks_[local]; }
  // Returns nothing for a rank on another host.
  std::optional<int> local_rank_of(int rank) const;
  PeerState peer_state(int rank) const;
  Presence presence_of(int rank) const;

  // Returns once `ready()` is true or the group has failed. This is a SupervisedWait that also
  // checks the lifelines and drives the network. A time-out, an interrupt or an error from
  // `check_peers` is not thrown: it fails the group.
  template <class Ready, class CheckPeers, class Describe>
  void wait(Doorbell& bell, Millis timeout, const Ready& ready, const CheckPeers& check_peers,
            const Describe& describe) {
    const auto is_over = [&] { return ready() || failed(); };
    if (remote_ == nullptr && spin_.spin_briefly(is_over)) return;
    wait_slowly(bell, timeout, is_over, check_peers, describe);
  }

  template <class Ready>
  bool spin_briefly(const Ready& ready) const {
    return spin_.spin_briefly(ready);
  }

  // Runs the checks that wait() makes before a sleep, except the deadline's, for a caller that is
  // too busy to sleep.
  void supervise_now(FunctionRef<void()> check_peers);

  // The name of the last collective that this rank announced, such as "all_reduce #41".
  std::string current_call() const;

  // Call this once all ranks of the host have joined, and before other threads use the Member.
  void start() noexcept;
  // How many cores this rank has to itself. Valid after start().
  int own_cores() const { return own_cores_; }
  bool in_one_process() const { return in_one_process_; }

  bool shares_process_with(int local) const;

  bool failed() const { return header_.first_to_fail.load() != 0; }

  // The first failure that any rank published. Requires failed().
  Error failure() const {
    return remote_ != nullptr ? remote_->agreed_failure() : first_failure_here();
  }
  Error first_failure_here() const;

  [[gnu::always_inline]] void throw_if_failed() const {
    if (failed()) [[unlikely]] {
      throw failure();
    }
  }

  // Publishes `error` and wakes everyone, unless the group has failed already.
  void fail(const Error& error);

  // Look for deaths among the ranks of this host, or for the death of one rank of any host.
  void check_lifelines();
  void check_on(int rank);

  // Calls check_lifelines(), unless another rank has taken a turn since this rank's last call.
  // Waiting ranks share the work that way.
  void check_lifelines_in_turn();

  // Whether `rank` has left, has been found dead by an earlier check, or is closing.
  bool is_gone(int rank) const;
  bool is_closing(int rank) const;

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

  void announce(Collective collective, uint64_t number) {
    // Relaxed: the value guards no memory, and only goes into messages.
    state().last_call.store((number << 8) + static_cast<uint64_t>(collective),
                            std::memory_order_relaxed);
  }

 private:
  // "rank 2's last collective was barrier #40", for the first few of `ranks`.
  std::string describe_last_calls(std::span<const int> ranks) const;

  void check_lifeline(int local);
  void wait_slowly(Doorbell& bell, Millis timeout, FunctionRef<bool()> is_over,
                   FunctionRef<void()> check_peers, SupervisedWait::Describe describe);
  void note_delay() const;
  void ring_all() const;

  std::shared_ptr<Segment> segment_;
  Header& header_;
  int size_;
  std::vector<int> ranks_;  // by local rank; empty if the two are the same
  int local_rank_;
  RankState& state_;
  RemoteRanks* remote_ = nullptr;
  Options options_;
  std::unique_ptr<Tracer> tracer_;
  bool in_one_process_ = true;
  SpinPolicy spin_;
  std::optional<CpuQuota> quota_ = cpu_quota();
  bool is_over_quota_ = false;
  int own_cores_ = 1;
  std::mutex failure_mutex_;
  std::atomic<uint64_t> checks_seen_{0};
  std::optional<Lifeline> lifeline_;
};

}  // namespace unisono::internal
