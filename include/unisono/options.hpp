#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <unisono/error.hpp>
#include <unisono/export.h>

namespace unisono::inline abi3 {

/// How a collective moves its data. See docs/internals.md. All algorithms give the same bits,
/// except `vendor`, which is NCCL or NVSHMEM, and `multimem`, which reduces in an NVLink switch.
enum class Algorithm {
  automatic,
  inlined,
  one_shot,
  two_shot,
  direct,
  vendor,
  multimem,
  inlined_two_shot
};

/// "auto", "inline", "one-shot", "two-shot", "direct", "vendor", "multimem" or "inline-two-shot".
UNISONO_API std::string_view to_string(Algorithm algorithm) noexcept;

/// As a device: the one that is current on the calling thread, as after cudaSetDevice, or else 0.
inline constexpr int current_device = -1;

/// One rank's settings. All ranks must agree on `backend`, and on a GPU backend also on
/// `algorithm`, `reproducible`, `multimem` and `vendor_above`. The other settings may differ.
struct Options {
  /// How long to wait for a late rank, in set-up and in each call. If this is left at its default,
  /// UNISONO_TIMEOUT replaces it.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);

  /// A wait this long prints one warning on stderr.
  std::chrono::milliseconds warn_after = std::chrono::seconds(30);

  /// Forces an algorithm for every call that it can run, however small. Measure before you set
  /// this.
  Algorithm algorithm = Algorithm::automatic;

  /// Polled by each thread that sleeps in the library, many times a second. Returning true, or
  /// throwing, ends the wait as Communicator::abort() would. It must be thread-safe.
  std::function<bool()> interrupted = nullptr;

  /// The backend for connect() and in_process(): see Collectives::backends(). If empty, the default
  /// of the host platform.
  std::string backend = {};

  /// Which of this process's devices the rank drives. The host backend has no use for it.
  int device = current_device;

  /// If true, a reduction on a GPU gives the same bits as on the CPU, or is `unsupported`.
  /// Reductions on the host are always reproducible.
  bool reproducible = false;

  /// Runs every collective, send and receive as if it had been given `unisono::async`. A call on a
  /// stream is then enqueued later too, unless the stream is capturing or is the thread's default.
  /// Before you use that stream again, wait for the call, or for an empty Communicator::submit.
  bool async_execution = false;

  /// If false, creating a communicator returns without waiting for other processes. Calls queue
  /// behind the set-up and report its errors, so this needs `async_execution`. `split` always
  /// waits.
  bool blocking_creation = true;

  /// Lets the communicators split from this one share its NCCL resources. A failure of one then
  /// fails them all. The host and nvshmem backends ignore this option.
  bool share_on_split = false;

  /// The most blocks that a GPU collective may run on, or 0 for no limit. The host and nvshmem
  /// backends have no use for it.
  int max_channels = 0;

  /// Lets the cuda backend reduce large calls in the NVLink switch, if there is one. That changes
  /// the result's bits, so `reproducible` forbids it. Algorithm::multimem implies this option.
  bool multimem = false;

  /// Runs NCCL in its blocking mode, which starts no thread for each call. The price: a call that
  /// waits inside NCCL to connect to a peer cannot be ended, by a time-out or in any other way.
  /// NCCL before 2.27 always runs so, and makes its connections at set-up.
  bool blocking_communicators = false;

  /// Polled by a call whose time-out has expired. The call goes on waiting for as long as this
  /// returns true. It must be thread-safe, and must neither throw nor call the library.
  std::function<bool()> keep_waiting = nullptr;

  /// Lends the rank's other threads to large copies and reductions on one host. It must call
  /// `task(0)` to `task(count - 1)`, on any threads, and return when all have returned. The tasks
  /// never throw or block. The library asks only if the rank has cores to spare, and never for more
  /// tasks than cores. It calls this from whichever thread is running the collective.
  std::function<void(int count, const std::function<void(int)>& task)> parallel_for = nullptr;

  /// The group's name in messages, `unisono inspect` and traces. If it is empty, a split is named
  /// after its parent and its color, and a shrink keeps the parent's name.
  std::string name = {};

  /// For a group that is part of a larger job: the number of each rank in that job. If it is empty,
  /// that is the rank itself. A split or a shrink works the numbers out, and ignores this. For
  /// join(), it may hold one number: the one that the newcomer wants.
  std::vector<int> job_ranks = {};

  /// Over NVLink, the cuda backend gives float reductions of more than this many bytes to NCCL.
  /// That is faster on very large calls, and changes the bits. `reproducible` overrides this.
  std::size_t vendor_above = SIZE_MAX;

  /// For `unisono nccl` alone, and may change in any release. With it, the cuda backend starts no
  /// NCCL communicator. A library thread calls it once if the communicator fails. Unisono's kernels
  /// keep their streams waiting until it returns.
  std::function<void(const Error& cause)> abort_vendor = nullptr;
};

}  // namespace unisono::inline abi3
