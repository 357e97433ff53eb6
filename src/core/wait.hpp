// The supervised wait, which every wait for another rank goes through. The wait returns when its
// condition holds, and throws if a peer is lost, the user interrupts, or the time-out expires. A
// slow wait also prints one warning.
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

// What a wait is still waiting for, to word a warning or a time-out. If `ranks` and `other` are
// both empty, everything awaited has just arrived.
struct Absence {
  std::string call;
  std::vector<int> ranks;
  std::string detail = {};
  std::string_view other = {};  // what is awaited, if not ranks
};

// Polls Options::interrupted.
bool is_interrupted(const Options& options) noexcept;

// The `aborted` error of a rank whose Options::interrupted returned true.
Error interruption(int rank);

// As the rank of a wait: a process that is yet to join a group.
inline constexpr int kNewcomer = -1;

// One wait by one rank. The time-out runs from construction, and `options` must outlive the wait.
class SupervisedWait {
 public:
  // Called only to word a warning or a time-out, so it may be slow.
  using Describe = FunctionRef<Absence()>;

  SupervisedWait(int rank, Millis timeout, const Options& options)
      : deadline_(timeout), options_(&options), rank_(rank) {}

  WaitDeadline& deadline() { return deadline_; }
  bool has_warned() const { return warned_; }
  void skip_warning() { warned_ = true; }

  // Waits for a condition in memory, whose writer rings `bell`. Each sleep is preceded by check(),
  // and before that by `check_peers`, which must throw if the condition can no longer become true.
  void until(Doorbell& bell, SpinPolicy* spin, FunctionRef<bool()> ready,
             FunctionRef<void()> check_peers, Describe describe, Millis longest_nap = kLongestNap);

  // Polls `ready` with a back-off, for a condition that has no Doorbell.
  void poll_until(FunctionRef<bool()> ready, Describe describe);

  // Checks once for an interrupt or a time-out, for a caller that sleeps in its own way, such as on
  // a socket. Throws `aborted` or `timeout`.
  void check(Describe describe);

  // The part of check() that does not poll for an interrupt, and so may run under a lock. Prints
  // the warning when it is due, and returns the `timeout` error once time is up.
  std::optional<Error> check_deadline(Describe describe);

 private:
  WaitDeadline deadline_;
  const Options* options_;
  int rank_;
  bool warned_ = false;
};

}  // namespace unisono::internal
