// The NCCL double's operations and groups, and the checks of their arguments.
#include <cmath>
#include <utility>

#include "double.hpp"

using namespace nccl_double;

namespace {

struct OpenGroup {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<ncclComm*> comms;
};

thread_local OpenGroup group;
std::atomic<int> threads{0};

bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  return !a.empty() && !b.empty() && std::less()(a.data(), b.data() + b.size()) &&
         std::less()(b.data(), a.data() + a.size());
}

ncclResult_t check_group(const ncclComm& comm) {
  int unmatched = 0;
  for (const Operation& a : comm.grouped) {
    if (a.peer == comm.rank && a.kind == Kind::send) ++unmatched;
    if (a.peer == comm.rank && a.kind == Kind::receive) --unmatched;
    for (const Operation& b : comm.grouped) {
      require(&a == &b || !(overlap(a.out, b.in) || overlap(a.out, b.out)),
              "an operation's output overlaps a buffer of another in its group");
    }
  }
  return unmatched == 0 ? ncclSuccess
                        : fail(ncclInvalidUsage, "a send to self and its receive need one group");
}

// Runs a group when its turn comes. Ending a communicator sets a flag and then waits for `running`
// to clear. This function sets `running` and then reads the flag, so it never touches an area that
// is gone.
void take_turn(ncclComm& comm, std::span<const Operation> operations, uint64_t ticket) {
  for (Pause pause; !*comm.aborted; pause()) {
    if ((ticket != 0 && comm.finished != ticket - 1) || comm.running.exchange(true)) continue;
    require(!comm.destroyed, "a graph was launched after its communicator was destroyed");
    if (!*comm.aborted) run(comm, operations);
    comm.running = false;
    break;
  }
  if (ticket != 0) ++comm.finished;
}

void order(CUstream first, CUstream second) {
  CUevent event = nullptr;
  cuEventCreate(&event, 0);
  cuEventRecord(event, first);
  cuStreamWaitEvent(second, event, 0);
  cuEventDestroy(event);
}

// The group runs on its first stream, and the others wait for it as it does for them.
ncclResult_t launch(ncclComm& comm, const std::vector<Operation>& operations,
                    std::span<const CUstream> streams) {
  if (*comm.aborted) return ncclSuccess;
  CUstreamCaptureStatus capture{};
  cuCtxPushCurrent(comm.context);
  cuStreamIsCapturing(streams[0], &capture);
  for (CUstream other : streams.subspan(1)) order(other, streams[0]);
  const uint64_t ticket = capture == CU_STREAM_CAPTURE_STATUS_NONE ? comm.issued + 1 : 0;
  const CUresult result = simulator::enqueue(
      streams[0], [&comm, operations, ticket] { take_turn(comm, operations, ticket); });
  for (CUstream other : streams.subspan(1)) order(streams[0], other);
  CUcontext popped = nullptr;
  cuCtxPopCurrent(&popped);
  if (result != CUDA_SUCCESS)
    return fail(ncclUnhandledCudaError, "the stream is not on the communicator's device");
  if (ticket != 0) comm.issued = ticket;
  return ncclSuccess;
}

// Waits for the blocking communicators among `comms`. A blocking communicator returns an error
// once, and a non-blocking one keeps returning it.
ncclResult_t await(std::span<ncclComm* const> comms) {
  ncclResult_t result = ncclSuccess;
  for (ncclComm* comm : comms) {
    const CallGuard guard(*comm);
    if (!comm->pending) continue;
    if (comm->config.blocking == 0) {
      if (result == ncclSuccess) result = ncclInProgress;
      continue;
    }
    for (Pause pause; advance(*comm) == ncclInProgress;) pause();
    if (comm->state != ncclSuccess) result = std::exchange(comm->state, ncclSuccess);
  }
  return result;
}

ncclResult_t add(Kind kind, const void* in, void* out, size_t count, ncclDataType_t type,
                 ncclRedOp_t op, int peer, ncclComm* comm, CUstream stream) {
  using enum unisono::DType;
  using unisono::Op;
  static constexpr std::array kTypes{i8,  u8,  i32, u32,  i64,      u64,
                                     f16, f32, f64, bf16, f8e4m3fn, f8e5m2};
  static constexpr std::array kOps{Op::sum, Op::prod, Op::max, Op::min, Op::avg};
  // As NCCL does, this asks through the exported symbol, which a layer may have taken over.
  ncclResult_t state = ncclSuccess;
  if (comm != nullptr && comm->config.blocking != 0) ncclCommGetAsyncError(comm, &state);
  return call(comm, [&] {
    if (state != ncclSuccess) return state;
    if (const ncclResult_t result = check_ready(*comm)) return result;
    require(!comm->finalized, "a communicator was used after it was finalized");
    if (peer < 0 || peer >= comm->size) return fail(ncclInvalidArgument, "no such root or peer");
    if (static_cast<size_t>(type) >= kTypes.size())
      return fail(ncclInvalidArgument, "no such type");
    if (static_cast<size_t>(op) >= kOps.size() + comm->factors.size())
      return fail(ncclInvalidArgument, "no such op");
    const float factor = op >= ncclNumOps ? comm->factors[op - ncclNumOps] : 1;
    if (op >= ncclNumOps) op = ncclSum;
    require(op != ncclAvg || type >= ncclFloat16, "an average of integers is not simulated");
    if (count == 0 && kind != Kind::send && kind != Kind::receive) return ncclSuccess;

    const size_t element = size_of(kTypes[type]);
    const size_t bytes = count * element;
    const bool is_root = peer == comm->rank;
    const bool reads = kind != Kind::receive && (kind != Kind::broadcast || is_root);
    const bool writes = kind != Kind::send && (kind != Kind::reduce || is_root);
    const size_t in_bytes = reads ? bytes * (kind == Kind::reduce_scatter ? comm->size : 1) : 0;
    const size_t out_bytes = writes ? bytes * (kind == Kind::all_gather ? comm->size : 1) : 0;
    const std::span source(static_cast<const std::byte*>(in), in_bytes);
    const std::span target(static_cast<std::byte*>(out), out_bytes);
    for (const auto buffer : {source, std::span<const std::byte>(target)}) {
      const auto address = reinterpret_cast<uintptr_t>(buffer.data());
      require(buffer.empty() || address != 0, "a buffer is null");
      require(buffer.empty() || address % element == 0, "a buffer is not aligned to its type");
    }
    const size_t own = bytes * comm->rank;
    require(!overlap(source, target) || source.data() + (kind == Kind::reduce_scatter ? own : 0) ==
                                            target.data() + (kind == Kind::all_gather ? own : 0),
            "the input and the output overlap, but not in the in-place form");
    if (std::ranges::count(comm->grouped_streams, stream) == 0)
      comm->grouped_streams.push_back(stream);
    comm->grouped.push_back({kind, source, target, bytes, kTypes[type], kOps[op], peer, factor});
    return ncclSuccess;
  });
}

constexpr int kAll = -1;

// As in NCCL, these collectives are groups of sends and receives. `from` and `to` are ranks or
// kAll.
ncclResult_t exchange(const void* in, void* out, size_t count, ncclDataType_t type, int from,
                      int to, ncclComm* comm, CUstream stream) {
  constexpr std::array kSizes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  const size_t bytes = count * kSizes.at(type);
  const auto covers = [](int ranks, int rank) { return ranks == kAll || ranks == rank; };
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; ++peer) {
    const auto* source = static_cast<const char*>(in) + (to == kAll ? peer * bytes : 0);
    auto* target = static_cast<char*>(out) + (from == kAll ? peer * bytes : 0);
    if (peer == comm->rank && source == target) continue;
    if (covers(from, comm->rank) && covers(to, peer))
      add(Kind::send, source, nullptr, count, type, ncclSum, peer, comm, stream);
    if (covers(to, comm->rank) && covers(from, peer))
      add(Kind::receive, nullptr, target, count, type, ncclSum, peer, comm, stream);
  }
  return ncclGroupEnd();
}

}  // namespace

ncclResult_t nccl_double::call(ncclComm* comm, const std::function<ncclResult_t()>& body) {
  ncclGroupStart();
  ncclResult_t result = ncclSuccess;
  if (comm == nullptr) {
    result = fail(ncclInvalidArgument, "the communicator is null");
  } else {
    const CallGuard guard(*comm);
    const std::thread::id self = std::this_thread::get_id();
    const std::thread::id before = std::exchange(comm->grouped_by, self);
    require(before == self || before == std::thread::id(),
            "a communicator is in the open groups of two threads");
    if (before != self) group.comms.push_back(comm);
    result = body();
  }
  if (result != ncclSuccess) group.error = result;
  const ncclResult_t at_end = ncclGroupEnd();
  return result != ncclSuccess ? result : at_end;
}

int nccl_double_threads() { return threads; }

ncclResult_t ncclGroupStart() { return ++group.depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return fail(ncclInvalidUsage, "no group is open");
  if (--group.depth > 0) return ncclSuccess;
  const OpenGroup closed = std::exchange(group, {});
  for (ncclComm* comm : closed.comms) {
    const CallGuard guard(*comm);
    comm->grouped_by = {};
    comm->polled = false;
    if (closed.error != ncclSuccess) {
      if (comm->config.blocking == 0) comm->state = closed.error;
    } else if (!comm->grouped.empty()) {
      comm->pending = [comm, operations = comm->grouped, verdict = check_group(*comm),
                       streams = comm->grouped_streams,
                       is_connected = connect(*comm, comm->grouped)] {
        if (verdict != ncclSuccess) return verdict;
        return *comm->aborted || is_connected() ? launch(*comm, operations, streams)
                                                : ncclInProgress;
      };
      if (comm->config.blocking == 0) ++threads;
    }
    comm->grouped.clear();
    comm->grouped_streams.clear();
  }
  return closed.error != ncclSuccess ? closed.error : await(closed.comms);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return add(Kind::all_reduce, sendbuff, recvbuff, count, datatype, op, 0, comm, stream);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return add(Kind::reduce, sendbuff, recvbuff, count, datatype, op, root, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return add(Kind::reduce_scatter, sendbuff, recvbuff, recvcount, datatype, op, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return add(Kind::all_gather, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return add(Kind::broadcast, sendbuff, recvbuff, count, datatype, ncclSum, root, comm, stream);
}

ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buff, buff, count, datatype, root, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return exchange(sendbuff, recvbuff, count, datatype, kAll, kAll, comm, stream);
}

ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return exchange(sendbuff, recvbuff, count, datatype, kAll, root, comm, stream);
}

ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream) {
  return exchange(sendbuff, recvbuff, count, datatype, root, kAll, comm, stream);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t /*residence*/, ncclComm_t comm) {
  require(datatype == ncclFloat32, "only a factor of f32 is simulated");
  *op = static_cast<ncclRedOp_t>(ncclNumOps + comm->factors.size());
  return comm->factors.push_back(*static_cast<float*>(scalar)), ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return comm->factors.at(op - ncclNumOps) = std::nanf(""), ncclSuccess;
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add(Kind::send, sendbuff, nullptr, count, datatype, ncclSum, peer, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add(Kind::receive, nullptr, recvbuff, count, datatype, ncclSum, peer, comm, stream);
}
