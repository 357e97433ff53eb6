// A lower bound on the time of a two-rank f32 all-reduce: shared buffers, with no checks, no
// deadline and no sleep.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <array>
#include <atomic>

#include "lane.hpp"

namespace race {

class BareLoop {
 public:
  BareLoop(unisono::Communicator& comm, const Work& work)
      : lane_(comm, {.bytes = work.bytes, .quick = work.quick, .symmetric = true}),
        slots_(comm.allocate<std::byte>(2 * sizeof(Slot))),
        rank_(comm.rank()),
        count_(std::max<size_t>(work.bytes / sizeof(float), 1)) {
    for (const int rank : {0, 1}) {
      in_.at(rank) = lane_.peers(false, rank);
      out_.at(rank) = lane_.peers(true, rank);
      posts_.at(rank) = reinterpret_cast<Slot*>(slots_.peer(rank).data());
    }
  }

  double time() {
    return lane_.burst([&] { count_ <= kMostStaged ? swap_inputs() : halve_the_work(); });
  }

 private:
  static constexpr size_t kMostStaged = 256;

  struct alignas(128) Slot {
    std::atomic<uint64_t> turn;
    std::array<float, kMostStaged> values;
  };

  // A barrier of the two ranks. Returns the peer's slot for this turn.
  const Slot& meet() {
    const Slot& theirs = posts_[1 - rank_][turn_ % 2];
    posts_[rank_][turn_ % 2].turn.store(turn_, std::memory_order_release);
    while (theirs.turn.load(std::memory_order_acquire) != turn_) {
#ifdef __SSE2__
      _mm_pause();
#endif
    }
    ++turn_;
    return theirs;
  }

  void swap_inputs() {
    std::copy_n(in_[rank_], count_, posts_[rank_][turn_ % 2].values.data());
    const Slot& theirs = meet();
    for (size_t i = 0; i < count_; ++i) out_[rank_][i] = in_[rank_][i] + theirs.values[i];
  }

  void halve_the_work() {
    const size_t middle = count_ / 32 * 16;
    const size_t end = rank_ == 0 ? middle : count_;
    size_t i = rank_ == 0 ? 0 : middle;
    const auto [left, right] = in_;
    const auto [first, second] = out_;
    meet();
#ifdef __SSE2__
    constexpr size_t kPastTheCache = 4 << 20;
    for (; count_ >= kPastTheCache && i + 16 <= end; i += 16) {
      for (float* out : {first, second}) {
        for (size_t at = i; at < i + 16; at += 4)
          _mm_stream_ps(out + at, _mm_add_ps(_mm_load_ps(left + at), _mm_load_ps(right + at)));
      }
    }
    _mm_sfence();
#endif
    for (; i < end; ++i) first[i] = second[i] = left[i] + right[i];
    meet();
  }

  Lane lane_;
  unisono::SymmetricArray<std::byte> slots_;
  int rank_;
  size_t count_;
  std::array<const float*, 2> in_{};
  std::array<float*, 2> out_{};
  std::array<Slot*, 2> posts_{};
  uint64_t turn_ = 1;
};

}  // namespace race
