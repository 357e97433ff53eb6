// Makes NCCL open its connections at set-up.
//
// NCCL connects each algorithm, and each pair of ranks, at first use, and that call blocks until
// the peers make theirs. A thread that drives several ranks would block in the first rank's call
// and never reach the second's. So at set-up, while each rank still has a thread of its own, we
// make calls that use every connection.
//
// NCCL_RUNTIME_CONNECT=0 would do part of this. But NCCL reads it once for the whole process, and
// hangs if processes differ in it, so a library cannot set it.
#include "cuda/nccl/handle.hpp"

namespace unisono::internal::nccl {
namespace {

// Larger groups do not connect their pairs in advance: each pair costs megabytes of buffers.
constexpr int kMostRanksToPair = 64;

}  // namespace

void connect_all(Core& core, int rank, int size, Bytes scratch) {
  const auto call = [&](GroupBody body) { core.group(core.side_stream, body, [] {}); };
  std::byte* const data = scratch.data();

  // NCCL picks an algorithm by collective, size and op: the NVSwitch can add, but not multiply.
  for (size_t count = 1; count * size * sizeof(float) <= scratch.size(); count *= 2) {
    std::byte* const own = data + (rank * count * sizeof(float));
    for (const Operator op : {Operator::sum, Operator::prod}) {
      call([&](Comm comm, CUstream on) {
        UNISONO_NCCL(ncclAllReduce, data, data, count * size, Type::f32, op, comm, on);
      });
    }
    call([&](Comm comm, CUstream on) {
      UNISONO_NCCL(ncclReduceScatter, data, own, count, Type::f32, Operator::sum, comm, on);
    });
    call([&](Comm comm, CUstream on) {
      UNISONO_NCCL(ncclAllGather, own, data, count, Type::f32, comm, on);
    });
  }
  // Broadcast and reduce always take the ring.
  call([&](Comm comm, CUstream on) {
    UNISONO_NCCL(ncclBroadcast, data, data, 1, Type::u8, 0, comm, on);
  });
  call([&](Comm comm, CUstream on) {
    for (int peer = 0; size <= kMostRanksToPair && peer < size; ++peer) {
      UNISONO_NCCL(ncclSend, data + size, 1, Type::u8, peer, comm, on);
      UNISONO_NCCL(ncclRecv, data + peer, 1, Type::u8, peer, comm, on);
    }
  });

  UNISONO_CUDA(cuEventRecord, core.event, core.side_stream);
  // No deadline is needed here: the set-up step that runs this function has one.
  for (Backoff backoff; !has_passed(core.event); backoff.pause()) core.is_idle();
}

}  // namespace unisono::internal::nccl
