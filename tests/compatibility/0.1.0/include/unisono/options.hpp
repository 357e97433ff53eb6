#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>

#include <unisono/export.h>

namespace unisono {

/// How a collective moves its data. See docs/internals.md. All give the same bits but `vendor`,
/// which is NCCL or NVSHMEM.
enum class Algorithm { automatic, inlined, one_shot, two_shot, direct, vendor };

/// "auto", "inline", "one-shot", "two-shot", "direct" or "vendor".
UNISONO_API std::string_view to_string(Algorithm algorithm) noexcept;

/// One rank's settings. Ranks need not agree on them, bar `backend`, and on a GPU backend
/// `algorithm` and `reproducible`.
struct Options {
  /// How long to wait for a late rank, in set-up and in each call. While it has this default,
  /// UNISONO_TIMEOUT replaces it.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);

  /// A wait this long prints one warning on stderr.
  std::chrono::milliseconds warn_after = std::chrono::seconds(30);

  /// Used for every call that it can run, however small. Measure before you set it.
  Algorithm algorithm = Algorithm::automatic;

  /// Polled by each thread that sleeps in the library, many times a second. Returning true, or
  /// throwing, ends the wait as Communicator::abort() would. It must be thread-safe.
  std::function<bool()> interrupted = nullptr;

  /// The backend for connect() and in_process(): see Collectives::backends(). If empty, the default
  /// of the host platform.
  std::string backend = {};

  /// Which of this process's devices the rank drives. The host backend has no use for it.
  int device = 0;

  /// A reduction on a GPU gives the CPU's bits, or is `unsupported`. Those on the host always do.
  bool reproducible = false;

  /// Runs every collective, send and receive as if it had been given `unisono::async`. One on a
  /// stream is still enqueued before it returns, but gives all its errors to its Future.
  bool async_execution = false;

  /// If false, creating a communicator returns without waiting for other processes. Calls queue
  /// behind the set-up and report its errors, so this needs `async_execution`. `split` always
  /// waits.
  bool blocking_creation = true;

  /// Lets the parts of a split of this communicator share its NCCL resources. A failure of one then
  /// fails them all. The host and nvshmem backends have no use for it.
  bool share_on_split = false;

  /// The most blocks that a GPU collective may run on, or 0 for no limit. The host and nvshmem
  /// backends have no use for it.
  int max_channels = 0;
};

}  // namespace unisono
