// The supervised wait, which every wait for another rank goes through. It ends when its condition
// holds, or else throws: because a peer is lost, the user has interrupted, or time is up. A slow
// wait prints one warning on the way.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <unisono/error.hpp>
#include <unisono/options.hpp>

#include "core/deadline.hpp"
#include "core/doorbell.hpp"
#include "core/function_ref.hpp"

namespace unisono::internal {

// What a wait is still waiting for. With neither `ranks` nor `other`, it has just arrived.
struct Absence {
  std::string call;
  std::vector<int> ranks;
  std::string detail = {};
  std::string_view other = {};  // what is awaited, if not ranks
};

// Polls Options::interrupted.
bool is_interrupted(const Options& options) noexcept;

// The `aborted` error of a rank whose Options::interrupted said so.
Error interruption(int rank);

// One wait of one rank. Its clock starts at construction, and `options` must outlive it.
class SupervisedWait {
 public:
  // Called only to word a warning or a time-out, so it may be slow.
  using Describe = FunctionRef<Absence()>;

  SupervisedWait(int rank, Millis timeout, const Options& options)
      : deadline_(timeout), options_(&options), rank_(rank) {}

  const Deadline& deadline() const { return deadline_; }

  // Waits for a condition in memory, whose writer rings `bell`. Before each sleep it calls
  // `check_peers`, which throws if the condition can never hold, and then check().
  void until(Doorbell& bell, Spin spin, FunctionRef<bool()> ready, FunctionRef<void()> check_peers,
             Describe describe, Millis longest_nap = kLongestNap);

  // Waits for a condition that signals nothing, by trying it with a back-off.
  void poll_until(FunctionRef<bool()> ready, Describe describe);

  // One step of supervision, for a caller that sleeps in its own way, such as on a socket. Throws
  // `aborted` on an interrupt, and `timeout` once time is up.
  void check(Describe describe);

  // The part of check() that calls none of the user's code, and so may run under a lock. It prints
  // the warning when that is due, and returns the `timeout`.
  std::optional<Error> check_deadline(Describe describe);

 private:
  Deadline deadline_;
  const Options* options_;
  int rank_;
  bool warned_ = false;
};

}  // namespace unisono::internal
