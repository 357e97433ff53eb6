// The round: the one primitive that all shared-memory algorithms are built on.
//
// Each rank has a stage, which is a staging buffer in shared memory, and a flag. In a round, each
// rank writes its stage and then meets the others: it raises its flag and waits for all other
// flags. It may then use any rank's stage.
//
// Rounds alternate between two stages and two flags, and need no other protection. Round r + 2
// reuses the memory of round r. A rank cannot start it until every rank has raised its flag for
// round r + 1, and a rank raises that flag only when it is done with round r.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "core/call.hpp"
#include "os/cpu.hpp"
#include "reduce/reduce.hpp"
#include "shm/levels.hpp"
#include "shm/member.hpp"
#include "shm/pair_buffers.hpp"
#include "shm/workers.hpp"

namespace unisono::internal {

// An error in a call's arguments. Every rank throws it from the same round, so the group stays
// usable.
class Rejection : public Error {
 public:
  explicit Rejection(const Error& error) : Error(error) {}
};

class Round {
 public:
  Round(const Segment& segment, uint64_t sequence)
      : flags_(&segment.flag(0, sequence % 2)),
        stages_(segment.stage(0, sequence % 2)),
        stage_stride_(segment.area_bytes()),
        sequence_(sequence) {}

  uint64_t sequence() const { return sequence_; }
  Flag& flag(int rank) const { return flags_[rank]; }
  std::byte* stage(int rank) const { return stages_ + (rank * stage_stride_); }

  bool has_arrived(int rank) const {
    // Acquire: pairs with the release in meet().
    return flag(rank).sequence.load(std::memory_order_acquire) == sequence_;
  }

  // Raises this rank's flag and calls `wait(all_arrived)`, which must return once all ranks have
  // arrived or the group has failed. Returns false if some ranks are then still missing. A failure
  // alone does not make the result false, because a rank may finish this round and fail the group
  // afterwards.
  template <class Wait>
  [[nodiscard]] bool meet(int rank, int size, Doorbell& bell, const Wait& wait) const {
    // Release: publishes the flag and the stage to has_arrived().
    flag(rank).sequence.store(sequence_, std::memory_order_release);
    int next = 0;
    const auto all_arrived = [&] {
      while (next < size && (next == rank || has_arrived(next))) ++next;
      return next == size;
    };
    wait(all_arrived);
    if (!all_arrived()) return false;
    // The last rank to arrive gets here without waiting, so it wakes the sleepers promptly.
    bell.ring();
    return true;
  }

 private:
  Flag* flags_;
  std::byte* stages_;
  size_t stage_stride_;
  uint64_t sequence_;
};

class PeerCalls;

// One rank's view of the rounds on its host. Ranks here are local ranks. For one thread at a time.
class alignas(kLinePair) Team {
 public:
  // Throws a Rejection that says which ranks differ and how. If the calls match, returns whether
  // the ranks also proposed the same algorithm. All ranks read the same descriptors, so all reach
  // the same result.
  using Diagnosis = bool (*)(const Team& team, PeerCalls& peers, const Call& call);

  Team(Member& member, Diagnosis diagnosis);
  // Call this after Member::start().
  void start();

  Member& member() const { return member_; }
  Heap& heap() const { return member_.heap(); }
  PairBuffers& pair_buffers() { return pair_buffers_; }
  const Workers& workers() const { return workers_; }
  // Null if the team has one level.
  const Levels* levels() const { return levels_.get(); }
  int rank() const { return rank_; }
  int size() const { return size_; }
  size_t stage_bytes() const { return segment_.stage_bytes(); }

  // The size of one rank's share, when a stage is divided among the ranks in whole cache lines.
  size_t share_bytes() const { return share_bytes_; }

  // Whether small calls use the small stages. In a small team, page tables cost little.
  bool is_large() const { return size_ > kMostInSmallTeam; }
  std::byte* small_stage(const Round& round, int rank) const {
    return segment_.small_stage(rank, round.sequence() % 2);
  }

  // The scope of one collective that the user called. Numbers the call, and publishes its start and
  // end.
  class InCall {
   public:
    InCall(Team& team, Collective collective) : team_(team) {
      team.collective_ = collective;
      team.member_.announce(collective, ++team.calls_);
    }
    InCall(const InCall&) = delete;
    InCall& operator=(const InCall&) = delete;
    // Relaxed: the value guards no memory, and only goes into reports.
    ~InCall() { team_.member_.state().returned.store(team_.calls_, std::memory_order_relaxed); }

   private:
    Team& team_;
  };

  uint64_t call_number() const { return calls_; }

  // Counts the current call, once, as `weight` calls to which this rank was the last to arrive.
  void count_last_arrival(uint64_t weight = 1) {
    if (std::exchange(last_arrival_, calls_) != calls_)
      member_.activity().last_arrivals.add(weight);
  }

  // The current call's name in messages, such as "all_reduce #41".
  std::string call_name() const { return calls_ == 0 ? "set-up" : name_call(collective_, calls_); }

  // Makes the next meet() check that all ranks are running `call` with `algorithm`.
  void propose(const Call& call, Algorithm algorithm) {
    proposed_ = &call;
    set_last_algorithm(algorithm);
  }

  // Relaxed: other threads only report the value.
  void set_last_algorithm(Algorithm chosen) { algorithm_.store(chosen, std::memory_order_relaxed); }
  // Thread-safe.
  Algorithm last_algorithm() const { return algorithm_; }

  // A rank must meet the others in each round before it starts the next.
  Round next_round() { return {segment_, ++sequence_}; }

  // Waits for all ranks, and throws the group's failure if they do not arrive. The first meeting
  // after propose() also compares the ranks' calls. It throws a Rejection if the calls differ, and
  // returns false if only the algorithms differ. No output may be written before that meeting.
  [[nodiscard]] bool meet(const Round& round) {
    if (proposed_ != nullptr) return meet_first(round);
    synchronise(round);
    return true;
  }

  // Like meet(), but never compares the ranks' calls.
  void synchronise(const Round& round) {
    levels_ ? void(meet_in_two_levels(round)) : meet_all(round, /*is_first=*/false);
  }

  // The first meeting of a call, for a caller that has its signature and block size at hand.
  [[nodiscard, gnu::always_inline]] bool meet_first(const Round& round, const Call& call,
                                                    Signature signature, size_t block_bytes) {
    Flag& mine = round.flag(rank_);
    mine.signature = signature;
    mine.block_bytes = block_bytes;
    mine.checksum = call.checksum;
    timeout_ = call.timeout;
    CallSummary all{std::bit_cast<uint64_t>(signature), block_bytes, call.checksum};
    if (levels_) [[unlikely]] {
      sample_last_arrival(round);
      all = meet_in_two_levels(round);
    } else {
      meet_all(round, /*is_first=*/true);
      for (int rank = 0; rank < size_; ++rank) {
        if (rank != rank_) all.add(CallSummary::of(round.flag(rank)));
      }
    }
    longest_block_ = all.longest_block;
    if (!all.signatures_differ && all.checksum == 0 && call.refusal == nullptr &&
        (!all.blocks_differ || call.shape().uneven())) [[likely]] {
      return true;
    }
    return compare_in_detail(round, call);
  }

  bool diagnose(PeerCalls& peers, const Call& call) const { return diagnosis_(*this, peers, call); }

  // The ranks of this host that have not raised their flag in `round`. They are given as ranks of
  // the communicator, ascending.
  std::vector<int> absent_from(const Round& round) const;

  // Call after a meeting. Prefetches for writing the cache lines that this rank will write in the
  // next round, assuming that it stages as much again. Peers still cache those lines, and
  // invalidating their copies would otherwise delay this rank's next flag.
  [[gnu::always_inline]] void prepare_next_round(size_t stage_bytes) const {
    constexpr size_t kMostBytes = 2048;
    const Round next(segment_, sequence_ + 1);
    prefetch_to_write(&next.flag(rank_));
    for (size_t at = 0; at < std::min(stage_bytes, kMostBytes); at += kCacheLine) {
      prefetch_to_write(next.stage(rank_) + at);
    }
  }

  // What would have suited all ranks in the latest call with lists.
  Algorithm suited_lists = Algorithm::one_shot;

  // The size of the longest block of any rank. Valid after the call's first meeting.
  size_t longest_block() const { return longest_block_; }

  // Chooses streaming stores if the output of `call` is too large to stay, beside the input, in
  // this rank's share of the last-level cache.
  Caching caching_for(const Call& call) const {
    const size_t blocks = call.shape().out.per_rank ? size_ : 1;
    if (call.block_bytes() * blocks < stream_from_) return Caching::cached;
    return call.shape().reduces || !quirks.slow_to_stream_copies ? Caching::streamed
                                                                 : Caching::cached;
  }

  // Scratch lists with room for every rank, so that calls allocate nothing.
  std::span<const std::byte*> sources() { return std::span(sources_).first(size_); }
  std::span<Destination> destinations() { return std::span(destinations_).first(size_); }

 private:
  bool meet_first(const Round& round);
  bool compare_in_detail(Round round, const Call& call);
  CallSummary meet_in_two_levels(Round round);
  void sample_last_arrival(Round round);
  void wait_for_all(Round round);
  void wait(const Round& round, FunctionRef<bool()> ready, FunctionRef<void()> before_sleep);
  void check_peers(const Round& round) const;

  [[gnu::always_inline]] void meet_all(const Round& round, bool is_first) {
    const auto wait_for = [&](const auto& all_arrived) {
      if (is_first && all_arrived()) return count_last_arrival();
      if (!member_.spin_briefly(all_arrived)) wait_for_all(round);
    };
    if (!round.meet(rank_, size_, bell_, wait_for)) throw_failure();
  }
  [[noreturn]] void throw_failure() const;

  Member& member_;
  const Segment& segment_;
  Doorbell& bell_;
  int rank_;
  int size_;
  size_t share_bytes_;
  size_t stream_from_;
  uint64_t sequence_;
  PairBuffers pair_buffers_;

  uint64_t calls_ = 0;
  uint64_t last_arrival_ = 0;  // the latest call that count_last_arrival() has counted
  Collective collective_ = Collective::barrier;
  const Call* proposed_ = nullptr;
  std::atomic<Algorithm> algorithm_ = Algorithm::automatic;
  Millis timeout_{};
  size_t longest_block_ = 0;

  Diagnosis diagnosis_;
  Workers workers_;
  std::unique_ptr<Levels> levels_;
  // Not allocated separately, because they could then share cache lines with another thread's
  // lists.
  std::array<const std::byte*, kMaxRanksPerHost> sources_{};
  std::array<Destination, kMaxRanksPerHost> destinations_{};
};

}  // namespace unisono::internal
