#pragma once

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <unisono/buffer.hpp>
#include <unisono/error.hpp>
#include <unisono/executor.hpp>
#include <unisono/export.h>
#include <unisono/future.hpp>
#include <unisono/options.hpp>
#include <unisono/symmetric.hpp>
#include <unisono/transfer.hpp>
#include <unisono/types.hpp>

namespace unisono::internal {
class Engine;
}  // namespace unisono::internal

namespace unisono::inline abi3 {

class Memory;
class Store;

/// As the color of a split: this rank joins no group.
inline constexpr int no_color = -1;

/// What Communicator::health() found. True when all is well.
struct Health {
  std::optional<Error> error;

  explicit operator bool() const noexcept { return !error.has_value(); }
};

/// One rank's totals since it joined its group. Subtract two of them for rates.
struct Statistics {
  /// Collectives that have begun, and sends and receives.
  std::uint64_t calls = 0;
  std::uint64_t transfers = 0;
  /// The sum of their sizes. A collective's size is the longer of its input and its output.
  std::uint64_t bytes = 0;
  /// In how many collectives on host memory this rank was the last to arrive. If ranks arrive
  /// together, several may count the call, or none.
  std::uint64_t last_arrivals = 0;
  /// Time spent waiting for other ranks or the network, without the first few microseconds of each
  /// wait. A wait counts once it has ended. Waits on a GPU do not count.
  std::chrono::nanoseconds waited{};
  /// Time since the rank joined.
  std::chrono::nanoseconds elapsed{};
};

/// One rank's handle on a group. Move-only.
///
/// Every rank must make the same collectives in the same order. Each collective waits for all ranks
/// and checks that their arguments agree. A failure is reported as an Error, which is thrown or
/// held by the Future, depending on the Executor.
///
/// All methods but assignment and destruction are thread-safe. Collectives run in the order issued,
/// from whichever thread. Sends and receives progress independently of collectives.
///
/// For an in-place call, the input and the output may be the same buffer, or one may be this rank's
/// own block of the other. Any other overlap with an output is `invalid_argument`.
class UNISONO_API Communicator {
 public:
  /// An empty handle, as after a move. Using it throws `invalid_argument`.
  Communicator() noexcept;
  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;

  /// Waits for this rank's async calls, or aborts them if an exception is in flight, and leaves the
  /// group. The destructor does not wait for the other ranks. It cancels receives that have
  /// no_timeout, and once the process is exiting it gives the others only a second.
  ~Communicator();

  /// False for an empty handle.
  explicit operator bool() const noexcept { return engine_ != nullptr; }

  /// This rank's number, from 0 to size() - 1, and how many ranks the group has.
  int rank() const;
  int size() const;

  /// The group's name, and this rank's number in the whole job: see Options::name and job_ranks.
  const std::string& name() const;
  int job_rank() const;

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

  /// Gathers rank r's input into block r of `out` on `root`. That holds size() equal blocks, or is
  /// a list of blocks that may differ in count. The other ranks' `out` is ignored.
  Future gather(const ConstBuffer& in, const Buffer& out, int root, const Executor& executor = {});
  Future gather(const ConstBuffer& in, BufferList out, int root, const Executor& executor = {});
  Future gather(const ConstBuffer& in, std::initializer_list<Buffer> out, int root,
                const Executor& executor = {}) {
    return out.size() == 0 ? gather(in, Buffer(), root, executor)
                           : gather(in, BufferList(out), root, executor);
  }

  /// Rank r gets block r of `in` on `root`, which may be a list too. The other ranks' `in` is
  /// ignored.
  Future scatter(const ConstBuffer& in, const Buffer& out, int root, const Executor& executor = {});
  Future scatter(ConstBufferList in, const Buffer& out, int root, const Executor& executor = {});
  Future scatter(std::initializer_list<ConstBuffer> in, const Buffer& out, int root,
                 const Executor& executor = {}) {
    return in.size() == 0 ? scatter(ConstBuffer(), out, root, executor)
                          : scatter(ConstBufferList(in), out, root, executor);
  }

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

  /// Call this in place of a collective that this rank cannot make, so that the other ranks do not
  /// wait for it. All ranks get the error `cause`, with this rank named, and the communicator stays
  /// usable. The method is for wrappers that check arguments of their own.
  Future refuse(const Error& cause, const Executor& executor = {});

  /// Runs `task` in the order of collectives. The collectives that it makes on this communicator
  /// run at once, with none between them, and block even if they are async. If it waits for a later
  /// call, that runs at once too. What it throws is the call's error. It has no time-out, and the
  /// calls behind it wait until it returns. The method is for wrappers whose one operation takes
  /// several steps, such as packing, reducing and unpacking.
  Future submit(std::function<void()> task, const Executor& executor = {});

  /// Sends `in` to the next receive on `target` that has this tag. The tag must not be negative.
  /// The send and the receive must agree on count and dtype. A blocking send may wait for its
  /// receive.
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

  /// Like recv(), for a message that may be shorter than `out`: see Transfer::recv_up_to.
  Future recv_up_to(const Buffer& out, std::size_t& count, int source, int tag = 0,
                    const Executor& executor = {});

  /// Runs sends and receives together, so that their order cannot deadlock. The call completes when
  /// all transfers have ended, and reports the first error among them.
  Future group(std::span<const Transfer> transfers, const Executor& executor = {});
  Future group(std::initializer_list<Transfer> transfers, const Executor& executor = {}) {
    return group(std::span(transfers.begin(), transfers.size()), executor);
  }

  /// A blocking collective: ranks with the same `color` form a new group, ordered by `key` and then
  /// by rank. With no_color the result is an empty handle. The new communicator takes this one's
  /// options unless given its own, and its lifetime and failures are independent of this one's.
  /// Throws as any collective does, and `invalid_argument` for a negative color other than
  /// no_color.
  Communicator split(int color, int key = 0);
  Communicator split(int color, int key, const Options& options);

  /// Forms a new group of the ranks that call shrink() within the time-out, in their old order.
  /// Each rank may call it once. The new communicator takes this one's options unless given its
  /// own.
  ///
  /// The call first fails this communicator, so that ranks blocked in it return and can shrink too.
  /// It does not wait for a rank that has died or has destroyed its communicator. The callers must
  /// be a majority of the ranks not known to be dead or gone. Without that majority, and on a rank
  /// that comes too late, the call throws `aborted`.
  ///
  /// A rank that dies just as the new group forms may still be a member. The next call on the new
  /// communicator then throws `peer_lost`.
  Communicator shrink();
  Communicator shrink(const Options& options);

  /// As shrink(), but the ranks in `gone` count as dead: the call neither waits for them nor needs
  /// them for its majority. If the two sides of a cut network name each other, both go on.
  ///
  /// All callers must name the same ranks, in any order, or they get `mismatch`. A named rank that
  /// is alive gets `aborted`. Naming the caller itself, or a rank that does not exist, throws
  /// `invalid_argument` and leaves this communicator as it was.
  Communicator shrink_without(const std::vector<int>& gone);
  Communicator shrink_without(const std::vector<int>& gone, const Options& options);

  /// A blocking collective: forms a new group of this one's ranks, which keep their numbers, and of
  /// the newcomers that are waiting in join() on `store`. With no store, that is the job's own, as
  /// under `unisono run`. The new communicator takes this one's options.
  ///
  /// If nobody is waiting the result is an empty handle, so a loop may ask at every step. With
  /// `at_least`, the call waits for that many newcomers, and otherwise throws `timeout`.
  ///
  /// This communicator stays as it was, whether or not the call succeeds, unless one of its own
  /// ranks is lost or late. On the nvshmem backend the call is `unsupported`.
  Communicator grow(int at_least = 0, std::shared_ptr<Store> store = nullptr);

  /// For a communicator from shrink(), element r is the rank that its rank r had in the parent. For
  /// any other communicator, the list is empty. The list lives as long as the communicator.
  std::span<const int> parent_ranks() const;

  /// A blocking collective: every rank gets its copy of a symmetric array. All must pass the same
  /// count and type. A collective whose buffers lie in such arrays on all ranks works on them
  /// directly, without a copy through staging buffers. Throws as any collective does, and
  /// `out_of_memory` if the ranks' copies do not fit.
  SymmetricBuffer allocate(std::size_t count, DType dtype);
  template <Element T>
  SymmetricArray<T> allocate(std::size_t count) {
    return SymmetricArray<T>(allocate(count, dtype_of<T>));
  }

  /// Like allocate(), but in device memory, aligned to 256 bytes. Needs a GPU backend. On `cuda`,
  /// an all-reduce, reduce-scatter or all-gather on such arrays skips the staging buffers, and all
  /// ranks must then pass the same offsets into the same arrays. On `nccl` the array is registered
  /// memory. Destroy an array only when no stream or graph still uses it.
  SymmetricBuffer allocate_on_device(std::size_t count, DType dtype);
  template <Element T>
  SymmetricArray<T> allocate_on_device(std::size_t count) {
    return SymmetricArray<T>(allocate_on_device(count, dtype_of<T>));
  }

  /// Registers `memory`, from the nccl backend's Collectives::allocate, so that NCCL can use it
  /// without staging. Registering waits for no rank, but in each later call either all ranks or
  /// none must pass registered buffers. Once `memory` is destroyed, it is freed by the next
  /// registration or with the communicator. For other memory, or without NCCL, the call does
  /// nothing.
  void register_memory(const Memory& memory);

  /// The one-sided calls below need no action from the other rank, and run on the calling thread.
  /// `remote` and `signal` point into this rank's copy of an array from allocate(), and stand for
  /// the same offset in the other rank's copy. A range outside the copy, or buffers that differ in
  /// count or dtype, are `invalid_argument`. A rank on another host is `unsupported`.
  ///
  /// The nvshmem backend's arrays are device memory, so with that backend these calls need
  /// `on(stream)`, and only enqueue. From any other executor, they take only the time-out.

  /// Copies `local` to `remote` on `target`. `local` may be reused once the call returns.
  void put(const Buffer& remote, const ConstBuffer& local, int target,
           const Executor& executor = {});

  /// Copies `remote` on `source` to `local`, and returns when the data has arrived.
  void get(const Buffer& local, const ConstBuffer& remote, int source,
           const Executor& executor = {});

  /// A put, and then a change to `signal` on `target`. Whoever sees the change sees the data. The
  /// buffers may be empty.
  void put_signal(const Buffer& remote, const ConstBuffer& local, std::uint64_t* signal,
                  std::uint64_t value, SignalOp op, int target, const Executor& executor = {});

  /// Waits until this rank's `signal` compares with `value` as `compare` says, and returns the
  /// signal's value at that moment. `source` is the rank that will signal, or any_source. Losing
  /// the source ends the wait, as it would end a `recv`. With `on(stream)`, the stream waits
  /// instead of the caller, and the result is `value`.
  std::uint64_t wait_signal(const std::uint64_t* signal, Compare compare, std::uint64_t value,
                            int source, const Executor& executor = {});

  /// Earlier puts reach each target before later ones do.
  void fence(const Executor& executor = {});

  /// Returns once all earlier puts have arrived.
  void quiet(const Executor& executor = {});

  /// Fails the communicator: every rank's pending and later calls end with `aborted`.
  void abort();
  /// Like abort(), but all ranks get `cause` as the error.
  void abort(const Error& cause);

  /// The ranks that have not reached this rank's latest collective on the host. Across hosts this
  /// asks the others, which takes up to 0.1 s, or 1.2 s if one is silent.
  std::vector<int> late_ranks() const;

  /// Reports why the communicator has failed. If it has not failed but a rank's process has died,
  /// reports `peer_lost`. The call neither waits nor changes anything.
  Health health() const;

  /// The algorithm that ran this rank's latest collective, or `automatic` before the first.
  Algorithm last_algorithm() const;

  /// The figures from which `unisono inspect` finds a straggler. The call does not wait.
  Statistics statistics() const;

  /// One line for a log, such as "rank 1 of 4 (host, processes)".
  std::string to_string() const;

 private:
  friend struct internal::Access;

  internal::Engine& engine() const;

  std::unique_ptr<internal::Engine> engine_;
};

}  // namespace unisono::inline abi3
