// Causality order, as PTX's memory model defines it, kept with vector clocks.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "program.hpp"

namespace simulator::ptx {

// One thread of a GPU. Threads with the same indices in a stream's successive kernels count as one.
struct ThreadId {
  static constexpr uint16_t kAll = 0xffff;

  bool operator==(const ThreadId&) const = default;

  // The narrowest scope that includes both threads.
  Scope distance_to(const ThreadId& other) const {
    if (device != other.device) return Scope::system;
    return stream == other.stream && block == other.block ? Scope::block : Scope::device;
  }

  uint16_t device = 0;
  uint16_t stream = 0;
  uint16_t block = kAll;
  uint16_t thread = kAll;
};

// The accesses that are known to come before some point. An entry covers a thread, a whole block or
// a whole stream, so a clock stays small however many threads there are. Copies are cheap.
class Clock {
 public:
  // Whether the access of `who` at `time` comes before this point. With `across_aliases`, a proxy
  // fence must also lie between the two.
  bool covers(ThreadId who, uint32_t time, bool across_aliases) const;

  // Whether this clock is an unchanged copy of `other`.
  bool is(const Clock& other) const { return entries_ == other.entries_; }

  void join(const Clock& other);
  void add(ThreadId who, uint32_t time);
  void fence_aliases();

 private:
  struct Entry {
    uint64_t key;
    uint32_t time;
    uint32_t fenced_time;
  };
  using Entries = std::vector<Entry>;  // sorted, so a stream or block comes before its parts

  static uint64_t key_of(ThreadId who);

  std::shared_ptr<const Entries> entries_;
};

// The clock that a strong write passes on to a reader, indexed by the narrowest scope that includes
// both threads.
using ByScope = std::array<Clock, 3>;

// A stream's position in causality order. Its kernels stamp their accesses with `now`.
struct StreamOrder {
  static StreamOrder& of_this_thread();

  // Orders a finished kernel or copy, and everything that it has `acquired`, before the stream's
  // later work, through any alias.
  void end_work(const Clock& acquired);

  uint16_t id;
  uint32_t now = 1;
  Clock clock = {};
};

// One thread's position in causality order.
class ThreadOrder {
 public:
  ThreadOrder(ThreadId own, StreamOrder& stream) : id(own), clock(stream.clock), stream_(&stream) {}

  uint32_t now() const { return stream_->now; }

  // Returns what a strong write publishes. The write releases by itself, or through an earlier
  // fence.
  ByScope publish(Semantics semantics);
  // Records a strong read of what `writer` published. The read acquires by itself, or at a later
  // fence.
  void observe(ThreadId writer, const ByScope& published, Semantics semantics);
  void fence(Semantics semantics);
  void fence_aliases();

  ThreadId id;
  Clock clock;

 private:
  // The clock, with this thread's own accesses so far.
  Clock snapshot();

  StreamOrder* stream_;
  ByScope fenced_;
  ByScope observed_;
};

}  // namespace simulator::ptx
