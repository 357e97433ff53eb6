// One rank's pending batches of sends and receives: their progress, deadlines and completion.
#pragma once

#include <list>
#include <memory_resource>
#include <mutex>

#include <unisono/executor.hpp>

#include "core/activity.hpp"
#include "core/doorbell.hpp"
#include "core/spin_lock.hpp"
#include "core/transfers.hpp"
#include "core/wait.hpp"
#include "os/handles.hpp"
#include "p2p/matcher.hpp"
#include "p2p/peer_check.hpp"

namespace unisono::internal {

struct Batch {
  // Whether the batch may rightly stay pending for the whole job, with nobody waiting for it.
  bool is_standing() const { return timeout == no_timeout && !completion->blocks(); }

  Completion* completion;
  Millis timeout;
  size_t unfinished;
  bool is_collective;
  std::pmr::list<Operation> operations;
  std::pmr::list<Batch>::iterator position = {};
  bool has_moved = false;  // since the last check of its deadline
  std::optional<Error> error = {};
  // The batch's time-out. It starts at the first check after the batch last made progress.
  std::optional<SupervisedWait> wait = {};
  // The least that has been on its way to its peers since then. A slow link is still draining that.
  uint64_t least_backlog = 0;
  // Since when it has held a thread up, or been due, without moving. From ticks(), or 0.
  int64_t stalled_since = 0;
  bool is_published = false;
  TraceSpan trace = {};
};

// A subclass supplies the channels, and the wait that calls advance() and check_batches().
// Thread-safe. See Transfers for the contracts of the methods of the same names.
class Mailbox : private Matcher::Peers {
 public:
  void post(std::span<const Transfer> transfers, Millis timeout, Completion& completion);
  std::vector<int> awaited_by(const Completion* completion);
  void cancel_receives(const Error& error, bool only_standing);

 protected:
  // The words that this rank shares with its peers. They are read too often for virtual calls.
  struct Shared {
    const std::atomic<uint32_t>& failed;  // nonzero once the group has failed
    std::atomic<uint32_t>& blocked;       // see PeerState
    Doorbell& bell;
    Activity& activity;
  };

  Mailbox(Roster& roster, Shared shared);
  ~Mailbox() = default;

  std::unique_lock<SpinLock> lock() { return std::unique_lock(mutex_); }
  // These three need the lock.
  bool has_batches() const { return !batches_.empty(); }
  bool has_sends() const { return matcher_.has_sends(); }
  bool has_unexpected() const { return matcher_.has_unexpected(); }

  bool advance();
  void check_batches();

 private:
  Presence presence_of(int rank) const final { return roster_.presence_of(rank); }

  bool end_batches();
  void check_for_losses();
  void check_deadlines();
  void note_remote_motion(Batch& batch, const LastMotion& motion);
  void publish_wait();
  Absence absence_of(const Batch& batch);

  Roster& roster_;
  Shared shared_;
  SpinLock mutex_;

  // Batches and operations are allocated from this arena. Calls reach the heap only when thousands
  // of transfers are pending.
  Mapping arena_;
  std::pmr::monotonic_buffer_resource arena_resource_;
  std::pmr::unsynchronized_pool_resource pool_;

  Matcher matcher_;
  PeerCheck peer_check_;
  std::pmr::list<Batch> batches_;
  std::pmr::list<Batch> ended_;  // whose completions are yet to be called
  Deadline next_check_{Millis(0)};
};

}  // namespace unisono::internal
