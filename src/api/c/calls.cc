// The C interface: collectives, sends and receives, and their futures.
#include <array>
#include <memory_resource>
#include <vector>

#include "api/access.hpp"
#include "api/c/handles.hpp"

using namespace unisono;
using namespace unisono::internal;

namespace {

// Runs `call(communicator, executor)`, blocking unless the caller wants a future.
template <class Body>
unisono_status submit(unisono_comm* comm, const unisono_executor* executor, unisono_future** future,
                      const Body& call) {
  if (future == nullptr) return guarded([&] { call(comm_of(comm), executor_of(executor)); });
  return create(future, "future",
                [&] { return call(comm_of(comm), executor_of(executor, async)); });
}

// A buffer of `count` elements per rank. If the total would overflow, `count` alone is used, which
// is still too large and which the Checker refuses.
template <class Void>
BasicBuffer<Void> blocks(const Communicator& comm, Void* data, size_t count, unisono_dtype dtype) {
  size_t total = 0;
  return block(data, __builtin_mul_overflow(count, comm.size(), &total) ? count : total, dtype);
}

// A list that lives for one call. It is kept on the stack unless it is very long.
template <class T>
class ShortList {
 public:
  template <class Make>
  ShortList(size_t size, const Make& make) {
    items_.reserve(size);
    for (size_t i = 0; i < size; ++i) items_.push_back(make(i));
  }

  std::span<const T> view() const { return items_; }

 private:
  std::array<std::byte, 8192> room_;
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size()};
  std::pmr::vector<T> items_{&memory_};
};

// A NULL list becomes an empty one, which the call refuses on all ranks.
template <class Void>
ShortList<BasicBuffer<Void>> listed(const Communicator& comm, Void* const* pointers,
                                    const size_t* counts, unisono_dtype dtype) {
  const size_t size = pointers != nullptr && counts != nullptr ? comm.size() : 0;
  return {size, [&](size_t rank) { return block(pointers[rank], counts[rank], dtype); }};
}

size_t own_count(const Communicator& comm, const size_t* counts) {
  return counts != nullptr ? counts[comm.rank()] : 0;
}

}  // namespace

unisono_status unisono_op_create(const char* name, size_t element_bytes, unisono_combine_fn combine,
                                 void* user, unisono_op* op) {
  return guarded([&] {
    required(op, "op");
    required(combine, "combine");
    const auto checked = [=](const void* left, const void* right, void* out, size_t count) {
      if (const int status = combine(user, left, right, out, count); status != 0)
        throw Error(Code::aborted, fmt::format("the status {}", status));
    };
    *op = static_cast<unisono_op>(add_custom_op({required(name, "name"), element_bytes, checked}));
  });
}

void unisono_op_destroy(unisono_op op) { remove_custom_op(static_cast<Op>(op)); }

unisono_status unisono_executor_create(unisono_executor** executor) {
  return create(executor, "executor", [] { return std::nullopt; });
}

unisono_status unisono_executor_set_timeout(unisono_executor* executor, int64_t millis) {
  return guarded([&] { required(executor, "executor")->timeout = Millis(millis); });
}

unisono_status unisono_executor_set_label(unisono_executor* executor, const char* label) {
  return guarded([&] { required(executor, "executor")->label = label != nullptr ? label : ""; });
}

unisono_status unisono_executor_set_shape(unisono_executor* executor, const int64_t* dimensions,
                                          size_t count) {
  return guarded([&] {
    if (count != 0) required(dimensions, "dimensions");
    required(executor, "executor")->dimensions.assign(dimensions, dimensions + count);
  });
}

unisono_status unisono_executor_set_stream(unisono_executor* executor, void* stream) {
  return guarded([&] { required(executor, "executor")->stream = stream; });
}

void unisono_executor_destroy(unisono_executor* executor) { delete executor; }

unisono_status unisono_future_wait(const unisono_future* future) {
  return guarded([&] { required(future, "future")->value.wait(); });
}

unisono_status unisono_future_wait_for(const unisono_future* future, int64_t millis) {
  return guarded([&] { required(future, "future")->value.wait_for(Millis(millis)); });
}

unisono_status unisono_future_ready(const unisono_future* future, int* ready) {
  return guarded(
      [&] { *required(ready, "ready") = required(future, "future")->value.ready() ? 1 : 0; });
}

unisono_status unisono_future_on_done(const unisono_future* future,
                                      void (*callback)(void*, unisono_status), void* user) {
  return guarded([&] {
    required(callback, "callback");
    required(future, "future")->value.on_done([=](const Error* error) {
      callback(user, error != nullptr ? record(*error) : UNISONO_OK);
    });
  });
}

void unisono_future_destroy(unisono_future* future) { delete future; }

unisono_status unisono_all_reduce(unisono_comm* comm, const void* in, void* out, size_t count,
                                  unisono_dtype dtype, unisono_op op,
                                  const unisono_executor* executor, unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.all_reduce(block(in, count, dtype), block(out, count, dtype), static_cast<Op>(op),
                          where);
  });
}

unisono_status unisono_reduce(unisono_comm* comm, const void* in, void* out, size_t count,
                              unisono_dtype dtype, int root, unisono_op op,
                              const unisono_executor* executor, unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.reduce(block(in, count, dtype), block(out, count, dtype), root, static_cast<Op>(op),
                      where);
  });
}

unisono_status unisono_reduce_scatter(unisono_comm* comm, const void* in, void* out, size_t count,
                                      unisono_dtype dtype, unisono_op op,
                                      const unisono_executor* executor, unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.reduce_scatter(blocks(own, in, count, dtype), block(out, count, dtype),
                              static_cast<Op>(op), where);
  });
}

unisono_status unisono_all_gather(unisono_comm* comm, const void* in, void* out, size_t count,
                                  unisono_dtype dtype, const unisono_executor* executor,
                                  unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.all_gather(block(in, count, dtype), blocks(own, out, count, dtype), where);
  });
}

unisono_status unisono_all_to_all(unisono_comm* comm, const void* in, void* out, size_t count,
                                  unisono_dtype dtype, const unisono_executor* executor,
                                  unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.all_to_all(blocks(own, in, count, dtype), blocks(own, out, count, dtype), where);
  });
}

unisono_status unisono_broadcast(unisono_comm* comm, const void* in, void* out, size_t count,
                                 unisono_dtype dtype, int root, const unisono_executor* executor,
                                 unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.broadcast(block(in, count, dtype), block(out, count, dtype), root, where);
  });
}

unisono_status unisono_gather(unisono_comm* comm, const void* in, void* out, size_t count,
                              unisono_dtype dtype, int root, const unisono_executor* executor,
                              unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.gather(block(in, count, dtype), blocks(own, out, count, dtype), root, where);
  });
}

unisono_status unisono_scatter(unisono_comm* comm, const void* in, void* out, size_t count,
                               unisono_dtype dtype, int root, const unisono_executor* executor,
                               unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.scatter(blocks(own, in, count, dtype), block(out, count, dtype), root, where);
  });
}

unisono_status unisono_permute(unisono_comm* comm, const void* in, void* out, size_t count,
                               unisono_dtype dtype, int source, const int* targets,
                               size_t target_count, const unisono_executor* executor,
                               unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    if (targets == nullptr && target_count != 0) {
      return Access::engine(own).refuse(Collective::permute, "the argument 'targets' is NULL",
                                        where);
    }
    const auto from = source == UNISONO_NO_SOURCE ? std::nullopt : std::optional(source);
    return own.permute(block(in, count, dtype), block(out, count, dtype), from,
                       std::span(targets, target_count), where);
  });
}

unisono_status unisono_barrier(unisono_comm* comm, const unisono_executor* executor,
                               unisono_future** future) {
  return submit(comm, executor, future,
                [&](Communicator& own, Executor where) { return own.barrier(where); });
}

unisono_status unisono_reduce_scatter_uneven(unisono_comm* comm, const void* const* in,
                                             const size_t* counts, void* out, unisono_dtype dtype,
                                             unisono_op op, const unisono_executor* executor,
                                             unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.reduce_scatter(listed(own, in, counts, dtype).view(),
                              block(out, own_count(own, counts), dtype), static_cast<Op>(op),
                              where);
  });
}

unisono_status unisono_all_gather_uneven(unisono_comm* comm, const void* in, void* const* out,
                                         const size_t* counts, unisono_dtype dtype,
                                         const unisono_executor* executor,
                                         unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.all_gather(block(in, own_count(own, counts), dtype),
                          listed(own, out, counts, dtype).view(), where);
  });
}

unisono_status unisono_all_to_all_uneven(unisono_comm* comm, const void* const* in,
                                         const size_t* in_counts, void* const* out,
                                         const size_t* out_counts, unisono_dtype dtype,
                                         const unisono_executor* executor,
                                         unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.all_to_all(listed(own, in, in_counts, dtype).view(),
                          listed(own, out, out_counts, dtype).view(), where);
  });
}

unisono_status unisono_gather_uneven(unisono_comm* comm, const void* in, size_t count,
                                     void* const* out, const size_t* counts, unisono_dtype dtype,
                                     int root, const unisono_executor* executor,
                                     unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.gather(block(in, count, dtype),
                      listed(own, out, own.rank() == root ? counts : nullptr, dtype).view(), root,
                      where);
  });
}

unisono_status unisono_scatter_uneven(unisono_comm* comm, const void* const* in,
                                      const size_t* counts, void* out, size_t count,
                                      unisono_dtype dtype, int root,
                                      const unisono_executor* executor, unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.scatter(listed(own, in, own.rank() == root ? counts : nullptr, dtype).view(),
                       block(out, count, dtype), root, where);
  });
}

unisono_status unisono_send(unisono_comm* comm, const void* in, size_t count, unisono_dtype dtype,
                            int target, int tag, const unisono_executor* executor,
                            unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.send(block(in, count, dtype), target, tag, where);
  });
}

unisono_status unisono_recv(unisono_comm* comm, void* out, size_t count, unisono_dtype dtype,
                            int source, int tag, int* sender, const unisono_executor* executor,
                            unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.group({Transfer::recv(block(out, count, dtype), source, tag, sender)}, where);
  });
}

unisono_status unisono_recv_up_to(unisono_comm* comm, void* out, size_t count, size_t* received,
                                  unisono_dtype dtype, int source, int tag, int* sender,
                                  const unisono_executor* executor, unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    return own.group({Transfer::recv_up_to(block(out, count, dtype),
                                           *required(received, "received"), source, tag, sender)},
                     where);
  });
}

unisono_status unisono_group(unisono_comm* comm, const unisono_transfer* transfers, size_t count,
                             const unisono_executor* executor, unisono_future** future) {
  return submit(comm, executor, future, [&](Communicator& own, Executor where) {
    const ShortList<Transfer> list(count, [&](size_t i) {
      const unisono_transfer& each = required(transfers, "transfers")[i];
      const Buffer buffer = block(each.data, each.count, each.dtype);
      return each.is_send != 0 ? Transfer::send(buffer, each.peer, each.tag)
                               : Transfer::recv(buffer, each.peer, each.tag, each.sender);
    });
    return own.group(list.view(), where);
  });
}
