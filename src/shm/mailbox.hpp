// Batches of sends and receives: waiting for them, their deadlines, and how they end.
#pragma once

#include <list>
#include <memory_resource>
#include <mutex>

#include "core/transfers.hpp"
#include "core/wait.hpp"
#include "p2p/matcher.hpp"
#include "shm/peer_check.hpp"
#include "shm/ring_channel.hpp"

namespace unisono::internal {

struct Batch {
  Completion* completion;
  Millis timeout;
  size_t unfinished;
  bool is_collective;
  std::optional<Error> error = {};
  std::optional<SupervisedWait> wait = {};  // from the first check since any of it moved
};

// Thread-safe. `post` and `progress` are as in Transfers.
class Mailbox final : private Matcher::Peers {
 public:
  explicit Mailbox(Member& member);

  void post(std::span<const Transfer> transfers, Millis timeout, Completion& completion);
  void progress(FunctionRef<bool()> done);

  // Throws the `mismatch` of an eager send that had already completed, if there is one.
  void throw_late_mismatch() {
    // Relaxed: a hint; take_mismatch() looks properly.
    if (member_.state().mismatch_reports.load(std::memory_order_relaxed) != 0) [[unlikely]] {
      find_and_throw_mismatch();
    }
  }

 private:
  Channel& open_channel(int rank) override;
  Presence presence_of(int rank) const override { return member_.presence_of(rank); }
  bool has_mismatch_report() const override { return member_.state().mismatch_reports != 0; }

  std::unique_lock<std::mutex> lock();
  void find_and_throw_mismatch();
  bool advance();
  bool end_batches();
  void check_batches();
  std::optional<Error> find_loss();
  Absence absence_of(const Batch& batch);

  Member& member_;
  std::mutex mutex_;

  // Calls take their bookkeeping from here, and reach the heap only with thousands pending.
  Mapping arena_;
  std::pmr::monotonic_buffer_resource arena_resource_;
  std::pmr::unsynchronized_pool_resource pool_;

  std::vector<RingChannel> rings_;  // by local rank
  Matcher matcher_;
  PeerCheck peer_check_;
  std::pmr::list<Batch> batches_;
};

}  // namespace unisono::internal
