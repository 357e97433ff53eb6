#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <unisono/buffer.hpp>
#include <unisono/error.hpp>
#include <unisono/executor.hpp>
#include <unisono/export.h>
#include <unisono/future.hpp>
#include <unisono/options.hpp>
#include <unisono/symmetric.hpp>
#include <unisono/transfer.hpp>
#include <unisono/types.hpp>

namespace unisono {

namespace internal {
class Engine;
}

/// As the color of a split: this rank joins no group.
inline constexpr int no_color = -1;

/// What Communicator::health() found. True when all is well.
struct Health {
  std::optional<Error> error;

  explicit operator bool() const noexcept { return !error.has_value(); }
};

/// One rank's handle on a group. Move-only.
///
/// Every rank must make the same collectives in the same order. Each waits for all ranks and checks
/// that they agree. An error is an Error, thrown or held by the Future as the Executor says.
///
/// All methods but assignment and destruction are thread-safe. Collectives run in the order issued,
/// from whichever thread; sends and receives progress apart from them.
///
/// An input may be the output, or the rank's own block of it (and the other way round). Any other
/// overlap with an output is `invalid_argument`.
class UNISONO_API Communicator {
 public:
  /// An empty handle, as after a move. Using it throws `invalid_argument`.
  Communicator() noexcept;
  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;

  /// Waits for this rank's async calls, or aborts them if an exception is in flight, and leaves the
  /// group. It does not wait for the other ranks.
  ~Communicator();

  /// False for an empty handle.
  explicit operator bool() const noexcept { return engine_ != nullptr; }

  /// This rank's number, from 0 to size() - 1, and how many ranks the group has.
  int rank() const;
  int size() const;

  /// Every rank gets the reduction of all inputs.
  Future all_reduce(const ConstBuffer& in, const Buffer& out, Op op = Op::sum,
                    const Executor& executor = {});
  Future all_reduce(const ConstBuffer& in, const Buffer& out, const Executor& executor) {
    return all_reduce(in, out, Op::sum, executor);
  }
  Future all_reduce(const Buffer& inout, Op op = Op::sum, const Executor& executor = {}) {
    return all_reduce(inout, inout, op, executor);
  }
  Future all_reduce(const Buffer& inout, const Executor& executor) {
    return all_reduce(inout, inout, Op::sum, executor);
  }

  /// `root` gets the reduction of all inputs. The other ranks' `out` is ignored.
  Future reduce(const ConstBuffer& in, const Buffer& out, int root, Op op = Op::sum,
                const Executor& executor = {});
  Future reduce(const ConstBuffer& in, const Buffer& out, int root, const Executor& executor) {
    return reduce(in, out, root, Op::sum, executor);
  }
  Future reduce(const Buffer& inout, int root, Op op = Op::sum, const Executor& executor = {}) {
    return reduce(inout, inout, root, op, executor);
  }
  Future reduce(const Buffer& inout, int root, const Executor& executor) {
    return reduce(inout, inout, root, Op::sum, executor);
  }

  /// Rank r gets the reduction of everyone's block r. `in` holds size() equal blocks, or is a list
  /// of blocks that may differ in count.
  Future reduce_scatter(const ConstBuffer& in, const Buffer& out, Op op = Op::sum,
                        const Executor& executor = {});
  Future reduce_scatter(ConstBufferList in, const Buffer& out, Op op = Op::sum,
                        const Executor& executor = {});
  Future reduce_scatter(std::initializer_list<ConstBuffer> in, const Buffer& out, Op op = Op::sum,
                        const Executor& executor = {}) {
    return reduce_scatter(ConstBufferList(in), out, op, executor);
  }
  Future reduce_scatter(const ConstBuffer& in, const Buffer& out, const Executor& executor) {
    return reduce_scatter(in, out, Op::sum, executor);
  }
  Future reduce_scatter(ConstBufferList in, const Buffer& out, const Executor& executor) {
    return reduce_scatter(in, out, Op::sum, executor);
  }
  Future reduce_scatter(std::initializer_list<ConstBuffer> in, const Buffer& out,
                        const Executor& executor) {
    return reduce_scatter(in, out, Op::sum, executor);
  }

  /// Block r of every rank's `out` becomes rank r's input. `out` holds size() equal blocks, or is a
  /// list of blocks that may differ in count.
  Future all_gather(const ConstBuffer& in, const Buffer& out, const Executor& executor = {});
  Future all_gather(const ConstBuffer& in, BufferList out, const Executor& executor = {});
  Future all_gather(const ConstBuffer& in, std::initializer_list<Buffer> out,
                    const Executor& executor = {}) {
    return all_gather(in, BufferList(out), executor);
  }

  /// Block j of rank i's `in` becomes block i of rank j's `out`. Each holds size() equal blocks, or
  /// both are lists of blocks that may differ in count.
  Future all_to_all(const ConstBuffer& in, const Buffer& out, const Executor& executor = {});
  Future all_to_all(ConstBufferList in, BufferList out, const Executor& executor = {});
  Future all_to_all(std::initializer_list<ConstBuffer> in, std::initializer_list<Buffer> out,
                    const Executor& executor = {}) {
    return all_to_all(ConstBufferList(in), BufferList(out), executor);
  }

  /// Every rank gets the input of `root`. The other ranks' `in` is ignored.
  Future broadcast(const ConstBuffer& in, const Buffer& out, int root,
                   const Executor& executor = {});
  Future broadcast(const Buffer& inout, int root, const Executor& executor = {}) {
    return broadcast(inout, inout, root, executor);
  }

  /// Block r of the `out` of `root` becomes rank r's input. The other ranks' `out` is ignored.
  Future gather(const ConstBuffer& in, const Buffer& out, int root, const Executor& executor = {});

  /// Rank r gets block r of the `in` of `root`. The other ranks' `in` is ignored.
  Future scatter(const ConstBuffer& in, const Buffer& out, int root, const Executor& executor = {});

  /// Sends `in` to each of `targets`, and fills `out` from `source`, or with zeros if there is
  /// none. `out` has the same count on all ranks. `in` is ignored if there are no targets.
  Future permute(const ConstBuffer& in, const Buffer& out, std::optional<int> source,
                 std::span<const int> targets, const Executor& executor = {});
  Future permute(const ConstBuffer& in, const Buffer& out, std::optional<int> source,
                 std::initializer_list<int> targets, const Executor& executor = {}) {
    return permute(in, out, source, std::span(targets.begin(), targets.size()), executor);
  }

  /// Completes once every rank has called it.
  Future barrier(const Executor& executor = {});

  /// Takes this rank's turn in a collective that it cannot make, so that the others do not wait for
  /// it. All ranks get `cause`, with this rank named, and the communicator stays usable. It is for
  /// wrappers that check arguments of their own.
  Future refuse(const Error& cause, const Executor& executor = {});

  /// Sends to the next receive of `target` that has this tag, which must not be negative. The two
  /// must agree on count and dtype. A blocking send may wait for its receive.
  Future send(const ConstBuffer& in, int target, int tag = 0, const Executor& executor = {});
  Future send(const ConstBuffer& in, int target, const Executor& executor) {
    return send(in, target, 0, executor);
  }

  /// Receives the oldest message with this tag from `source`, which may be any_source.
  /// Future::source() says who sent it.
  Future recv(const Buffer& out, int source, int tag = 0, const Executor& executor = {});
  Future recv(const Buffer& out, int source, const Executor& executor) {
    return recv(out, source, 0, executor);
  }

  /// Runs sends and receives together, so that their order cannot deadlock. It completes when all
  /// have, with the first error among them.
  Future group(std::span<const Transfer> transfers, const Executor& executor = {});
  Future group(std::initializer_list<Transfer> transfers, const Executor& executor = {}) {
    return group(std::span(transfers.begin(), transfers.size()), executor);
  }

  /// A blocking collective: ranks with the same `color` form a new group, ordered by `key` and then
  /// by rank. With no_color the result is empty. The new communicator takes this one's options
  /// unless given its own, and lives and fails apart from it. It throws as any collective does, and
  /// `invalid_argument` for any other negative color.
  Communicator split(int color, int key = 0);
  Communicator split(int color, int key, const Options& options);

  /// Forms a new group, in their old order, of the ranks that call this within the time-out. It
  /// fails this communicator first, so that ranks which wait in it can follow, and does not wait
  /// for a rank that has died or dropped it. The callers must be a majority of the other ranks: if
  /// not, and for a rank that comes too late, it throws `aborted`. A rank that dies just as the
  /// group forms may be part of it, and then the next call throws `peer_lost`. Each rank may call
  /// this once. The new communicator takes this one's options unless given its own.
  Communicator shrink();
  Communicator shrink(const Options& options);

  /// For a communicator from shrink(), the number that each of its ranks had before. For any other,
  /// empty. The list lives as long as the communicator.
  std::span<const int> parent_ranks() const;

  /// A blocking collective: every rank gets its copy of a symmetric array. All must pass the same
  /// count and type. A collective whose buffers lie in such arrays on all ranks skips the staging.
  /// It throws as any collective does, and `out_of_memory` if the copies do not fit.
  SymmetricBuffer allocate(std::size_t count, DType dtype);
  template <Element T>
  SymmetricArray<T> allocate(std::size_t count) {
    return SymmetricArray<T>(allocate(count, dtype_of<T>));
  }

  /// The one-sided calls need nothing of the other rank, and run on the calling thread. `remote`
  /// and `signal` lie in this rank's copy of an array from allocate(), and name the same place in
  /// the other rank's. A range outside that copy, or buffers that differ, are `invalid_argument`. A
  /// rank on another host is `unsupported`. The nvshmem backend's arrays are device memory: there
  /// these calls need `on(stream)`, and only enqueue. Of any other executor, only the time-out
  /// counts.

  /// Copies `local` to `remote` on `target`. `local` may be reused once it returns.
  void put(const Buffer& remote, const ConstBuffer& local, int target,
           const Executor& executor = {});

  /// Copies `remote` on `source` to `local`, and returns when it is there.
  void get(const Buffer& local, const ConstBuffer& remote, int source,
           const Executor& executor = {});

  /// A put, and then a change to `signal` on `target`. Whoever sees the change sees the data. The
  /// buffers may be empty.
  void put_signal(const Buffer& remote, const ConstBuffer& local, std::uint64_t* signal,
                  std::uint64_t value, SignalOp op, int target, const Executor& executor = {});

  /// Waits until this rank's `signal` compares so with `value`, and returns what it then held.
  /// `source` is the rank that will signal, or any_source: its loss ends the wait, as that of a
  /// `recv`. On a stream it is the stream that waits, and the result is `value`.
  std::uint64_t wait_signal(const std::uint64_t* signal, Compare compare, std::uint64_t value,
                            int source, const Executor& executor = {});

  /// Earlier puts reach each target before later ones do.
  void fence(const Executor& executor = {});

  /// Returns once all earlier puts have arrived.
  void quiet(const Executor& executor = {});

  /// Fails the communicator: every rank's pending and later calls end with `aborted`.
  void abort();

  /// Why the communicator has failed, or else `peer_lost` if a rank's process has died. It neither
  /// waits nor changes anything.
  Health health() const;

  /// What ran this rank's latest collective: `automatic` before the first.
  Algorithm last_algorithm() const;

  /// One line for a log, such as "rank 1 of 4 (host, processes)".
  std::string to_string() const;

 private:
  friend struct internal::Access;

  internal::Engine& engine() const;

  std::unique_ptr<internal::Engine> engine_;
};

}  // namespace unisono
