// For a program that has an NCCL communicator of its own, and a Communicator of the `cuda` backend
// over the same ranks beside it: see Options::abort_vendor. It is for `unisono nccl` alone, and may
// change in any release, so it is not installed.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

#include <unisono/communicator.hpp>
#include <unisono/export.h>

namespace unisono::cuda::inline abi3 {

/// Describes a call of NCCL's.
struct VendorCall {
  enum class Kind {
    all_reduce,
    reduce,
    reduce_scatter,
    all_gather,
    all_to_all,
    broadcast,
    gather,
    scatter,
    send,
    receive,
  };

  Kind kind;
  std::size_t count;  ///< Of one block, as NCCL counts.
  DType dtype;
  std::optional<Op> op = Op::sum;  ///< Empty for one that the program has made.
  int peer = 0;                    ///< Or the root.
};

/// Whether Unisono's kernels would take this call, if it were made on `comm`. All ranks get the
/// same answer.
UNISONO_API bool suits_kernels(const Communicator& comm, const VendorCall& call);

/// Calls `enqueue`, which must put `calls` on the executor's stream. They are then like any call on
/// a stream: ordered, compared between the ranks, timed, and shown by `unisono inspect` and in
/// traces. If `enqueue` throws, the communicator fails.
UNISONO_API Future supervise(Communicator& comm, std::span<const VendorCall> calls,
                             const Executor& executor, const std::function<void()>& enqueue);

}  // namespace unisono::cuda::inline abi3
