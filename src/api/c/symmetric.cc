// The C interface: symmetric memory.
#include "api/access.hpp"
#include "api/c/handles.hpp"

using namespace unisono;
using namespace unisono::internal;

namespace {

unisono_status allocate_with(SymmetricBuffer (Communicator::*allocate)(size_t, DType),
                             unisono_comm* comm, size_t count, unisono_dtype dtype,
                             unisono_array** array) {
  return guarded([&] {
    Communicator& own = comm_of(comm);
    if (array == nullptr)
      return Access::engine(own)
          .refuse(Collective::allocate, "the argument 'array' is NULL")
          .wait();
    *array = new unisono_array{(own.*allocate)(count, static_cast<DType>(dtype))};
  });
}

}  // namespace

unisono_status unisono_allocate(unisono_comm* comm, size_t count, unisono_dtype dtype,
                                unisono_array** array) {
  return allocate_with(&Communicator::allocate, comm, count, dtype, array);
}

unisono_status unisono_allocate_on_device(unisono_comm* comm, size_t count, unisono_dtype dtype,
                                          unisono_array** array) {
  return allocate_with(&Communicator::allocate_on_device, comm, count, dtype, array);
}

void* unisono_array_data(const unisono_array* array) {
  return array != nullptr ? array->value.buffer().data() : nullptr;
}

unisono_status unisono_array_peer(const unisono_array* array, int rank, void** data) {
  return guarded(
      [&] { *required(data, "data") = required(array, "array")->value.peer(rank).data(); });
}

void unisono_array_destroy(unisono_array* array) { delete array; }

unisono_status unisono_put(unisono_comm* comm, void* remote, const void* local, size_t count,
                           unisono_dtype dtype, int target, const unisono_executor* executor) {
  return guarded([&] {
    comm_of(comm).put(block(remote, count, dtype), block(local, count, dtype), target,
                      executor_of(executor));
  });
}

unisono_status unisono_get(unisono_comm* comm, void* local, const void* remote, size_t count,
                           unisono_dtype dtype, int source, const unisono_executor* executor) {
  return guarded([&] {
    comm_of(comm).get(block(local, count, dtype), block(remote, count, dtype), source,
                      executor_of(executor));
  });
}

unisono_status unisono_put_signal(unisono_comm* comm, void* remote, const void* local, size_t count,
                                  unisono_dtype dtype, uint64_t* signal, uint64_t value,
                                  unisono_signal_op op, int target,
                                  const unisono_executor* executor) {
  return guarded([&] {
    comm_of(comm).put_signal(block(remote, count, dtype), block(local, count, dtype), signal, value,
                             static_cast<SignalOp>(op), target, executor_of(executor));
  });
}

unisono_status unisono_wait_signal(unisono_comm* comm, const uint64_t* signal,
                                   unisono_compare compare, uint64_t value, int source,
                                   const unisono_executor* executor, uint64_t* seen) {
  return guarded([&] {
    const uint64_t held = comm_of(comm).wait_signal(signal, static_cast<Compare>(compare), value,
                                                    source, executor_of(executor));
    if (seen != nullptr) *seen = held;
  });
}

unisono_status unisono_fence(unisono_comm* comm, const unisono_executor* executor) {
  return guarded([&] { comm_of(comm).fence(executor_of(executor)); });
}

unisono_status unisono_quiet(unisono_comm* comm, const unisono_executor* executor) {
  return guarded([&] { comm_of(comm).quiet(executor_of(executor)); });
}
