#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>

#include <unisono/export.h>

namespace unisono {

/// How a collective moves its data. All give the same bits. See docs/internals.md.
enum class Algorithm { automatic, inlined, one_shot, two_shot, direct };

/// "auto", "inline", "one-shot", "two-shot" or "direct".
UNISONO_API std::string_view to_string(Algorithm algorithm) noexcept;

/// One rank's settings. Ranks need not agree on them.
struct Options {
  /// How long to wait for a late rank, in set-up and in each call. While it has this default,
  /// UNISONO_TIMEOUT replaces it.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);

  /// A wait this long prints one warning on stderr.
  std::chrono::milliseconds warn_after = std::chrono::seconds(30);

  /// Used for every call that it can run. For tests and measurements.
  Algorithm algorithm = Algorithm::automatic;

  /// Polled by each thread that sleeps in the library, many times a second. Returning true, or
  /// throwing, ends the wait as Communicator::abort() would. It must be thread-safe.
  std::function<bool()> interrupted = nullptr;

  /// The backend for connect() and in_process(): see Collectives::backends(). If empty, the default
  /// of the host platform.
  std::string backend = {};

  /// Which of this process's devices the rank drives. The host backend has no use for it.
  int device = 0;

  /// Runs every collective, send and receive as if it had been given `unisono::async`.
  bool async_execution = false;

  /// If false, creating a communicator returns without waiting for other processes. Calls queue
  /// behind the set-up and report its errors, so this needs `async_execution`. `split` always
  /// waits.
  bool blocking_creation = true;

  /// Lets the parts of a split share their parent's resources. The host backend has no use for it:
  /// its parts always have their own.
  bool share_on_split = false;

  /// The most channels that a collective may run on, or 0 for no limit. The host backend has no use
  /// for it: a rank's collective runs on one thread.
  int max_channels = 0;
};

}  // namespace unisono
