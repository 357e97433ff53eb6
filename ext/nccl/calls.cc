// A group's calls are held back until it ends. They then run in the order in which NCCL would
// launch them: communicator by communicator, and within one, collectives before sends. Between the
// calls that our kernels take, the rest go to NCCL as one group, under supervision.
#include "calls.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "companion.hpp"

namespace unisono::nccl {
namespace {

struct Entry {
  Call call;
  cuda::VendorCall description;
  bool suits_kernels;
};

// One communicator's calls in a group.
struct Share {
  std::shared_ptr<Companion> companion;
  std::shared_ptr<Communicator> communicator;
  ncclComm_t comm;
  std::vector<cudaStream_t> streams = {};  // the calls run on the first
  std::vector<Entry> entries = {};
};

struct Group {
  int depth = 0;
  ncclResult_t result = ncclSuccess;
  std::vector<Share> shares;
  std::vector<std::pair<ncclRedOp_t, ncclComm_t>> destroyed_ops;
  std::vector<std::shared_future<ncclResult_t>> creations;
};

thread_local Group open_group;

// An error wins over ncclInProgress, and that over ncclSuccess.
void merge(ncclResult_t& result, ncclResult_t next) {
  if (next != ncclSuccess && (result == ncclSuccess || result == ncclInProgress)) result = next;
}

static_assert(static_cast<int>(Kind::receive) == static_cast<int>(cuda::VendorCall::Kind::receive));

// Nothing for a call that NCCL will refuse or skip, or whose type is newer than the layer.
std::optional<cuda::VendorCall> describe(const Call& call, int size) {
  using enum DType;
  static constexpr std::array kTypes{i8,  u8,  i32, u32,  i64,      u64,
                                     f16, f32, f64, bf16, f8e4m3fn, f8e5m2};
  static constexpr std::array kOps{Op::sum, Op::prod, Op::max, Op::min, Op::avg};
  if (static_cast<size_t>(call.type) >= kTypes.size() || call.peer < 0 || call.peer >= size ||
      (call.count == 0 && call.kind < Kind::send))
    return std::nullopt;
  const auto op = static_cast<size_t>(call.op);
  return cuda::VendorCall{static_cast<cuda::VendorCall::Kind>(call.kind), call.count,
                          kTypes.at(call.type),
                          op < kOps.size() ? std::optional(kOps.at(op)) : std::nullopt, call.peer};
}

Future reduce_on_kernels(Communicator& comm, const Entry& entry) {
  const Call& call = entry.call;
  const size_t blocks = call.kind == Kind::reduce_scatter ? comm.size() : 1;
  const ConstBuffer in(call.in, call.count * blocks, entry.description.dtype);
  const Buffer out(call.out, call.count, entry.description.dtype);
  const Op op = entry.description.op.value();
  if (call.kind == Kind::reduce) return comm.reduce(in, out, call.peer, op, on(call.stream));
  if (call.kind == Kind::all_reduce) return comm.all_reduce(in, out, op, on(call.stream));
  return comm.reduce_scatter(in, out, op, on(call.stream));
}

// Takes from each share its leading calls of one sort, unless an earlier share on its GPU has
// calls left.
std::vector<Share> take_leading(std::vector<Share>& shares, bool suits_kernels) {
  std::vector<Share> taken;
  std::set<int> held_up;
  for (Share& share : shares) {
    int device = 0;
    UNISONO_REAL(ncclCommCuDevice, share.comm, &device);
    const auto end = std::ranges::find(share.entries, !suits_kernels, &Entry::suits_kernels);
    if (end != share.entries.begin() && !held_up.contains(device)) {
      taken.push_back({share.companion,
                       share.communicator,
                       share.comm,
                       share.streams,
                       {share.entries.begin(), end}});
      share.entries.erase(share.entries.begin(), end);
    }
    if (!share.entries.empty()) held_up.insert(device);
  }
  return taken;
}

ncclResult_t run_kernels(const Share& share) try {
  for (const Entry& entry : share.entries)
    share.companion->note_call(reduce_on_kernels(*share.communicator, entry), share.streams[0]);
  return ncclSuccess;
} catch (const Error& error) {
  return share.companion->tell(error);
}

// Gives the shares' calls to NCCL, in this thread's open group of NCCL's, and ends that.
ncclResult_t run_real(std::span<const Share> shares) {
  ncclResult_t result = ncclSuccess;
  for (const Share& share : shares) {
    for (const Entry& entry : share.entries) merge(result, enqueue_real(entry.call));
  }
  merge(result, UNISONO_REAL(ncclGroupEnd));
  if (result != ncclInProgress || shares.empty()) return result;
  result = ncclSuccess;
  for (const Share& share : shares) merge(result, share.companion->await_real(share.comm));
  return result;
}

// The same, with each share from `next` on under its communicator's supervision.
ncclResult_t run_supervised(std::span<const Share> shares, size_t next = 0) {
  if (next == shares.size()) return run_real(shares);
  const Share& share = shares[next];
  cudaStream_t stream = share.streams[0];
  std::vector<cuda::VendorCall> descriptions(share.entries.size());
  std::ranges::transform(share.entries, descriptions.begin(), &Entry::description);
  std::optional<ncclResult_t> result;
  const auto enqueue = [&] {
    result = run_supervised(shares, next + 1);
    if (result != ncclSuccess) throw Error(Code::system, last_error(share.comm));
  };
  try {
    share.companion->note_call(
        cuda::supervise(*share.communicator, descriptions, on(stream), enqueue), stream);
    // NCCL gives no error for a call that was cut short as it connected.
    return share.companion->failure_if_any();
  } catch (const Error& error) {
    if (!result) UNISONO_REAL(ncclGroupEnd);
    const ncclResult_t ours = share.companion->tell(error);
    return error.code() == Code::system && result && result != ncclSuccess ? *result : ours;
  }
}

// Calls must not run on unordered streams, so a refusal fails the communicator.
ncclResult_t order(const Share& share, cudaStream_t earlier, cudaStream_t later) {
  if (order_streams(earlier, later)) return ncclSuccess;
  const int rank = share.communicator->rank();
  const Error cause(Code::invalid_argument,
                    "the driver cannot order the streams of a group on rank " +
                        std::to_string(rank) + ". All must be in one capture, or none",
                    {rank});
  share.communicator->abort(cause);
  return share.companion->tell(cause);
}

// Runs all the calls, and ends this thread's open group of NCCL's. As in NCCL, they wait for all of
// their share's streams, and those wait for them.
ncclResult_t run_all(std::vector<Share> shares) {
  ncclResult_t result = ncclSuccess;
  for (Share& share : shares) {
    std::ranges::stable_partition(share.entries,
                                  [](const Entry& entry) { return entry.call.kind < Kind::send; });
    for (cudaStream_t other : std::span(share.streams).subspan(1))
      merge(result, order(share, other, share.streams[0]));
  }
  while (true) {
    for (const Share& part : take_leading(shares, true)) merge(result, run_kernels(part));
    merge(result, run_supervised(take_leading(shares, false)));
    if (std::ranges::all_of(shares, [](const Share& share) { return share.entries.empty(); }))
      break;
    UNISONO_REAL(ncclGroupStart);
  }
  for (const Share& share : shares) {
    for (cudaStream_t other : std::span(share.streams).subspan(1))
      merge(result, order(share, share.streams[0], other));
  }
  return result;
}

ncclResult_t run(Group& group) {
  const auto must_block = [](const Share& share) {
    return share.companion->is_blocking ||
           std::ranges::count(share.streams, cudaStreamPerThread) != 0;
  };
  const auto never_waits = [](const Share& share) {
    return std::ranges::all_of(share.entries, &Entry::suits_kernels);
  };
  if (!group.destroyed_ops.empty() || std::ranges::any_of(group.shares, must_block) ||
      std::ranges::all_of(group.shares, never_waits))
    return run_all(std::move(group.shares));

  // NCCL may have to wait for a peer, which a non-blocking call must not.
  ncclResult_t result = UNISONO_REAL(ncclGroupEnd);
  const auto work = on_own_thread([shares = group.shares]() mutable {
    std::vector<Share> own = std::move(shares);  // let go before the work counts as done
    for (const Share& share : own) share.companion->await_real(share.comm);
    UNISONO_REAL(ncclGroupStart);
    return run_all(std::move(own));
  });
  for (const Share& share : group.shares) share.companion->set_work(work);
  return merge(result, ncclInProgress), result;
}

}  // namespace

// NCCL's own group opens too, for the calls that the layer does not see.
ncclResult_t start_group() {
  if (depth_in_nccl == 0) ++open_group.depth;
  return UNISONO_REAL(ncclGroupStart);
}

ncclResult_t end_group(ncclSimInfo_t* simulation) {
  const auto end_real = [&] {
    return simulation != nullptr ? UNISONO_REAL(ncclGroupSimulateEnd, simulation)
                                 : UNISONO_REAL(ncclGroupEnd);
  };
  if (depth_in_nccl != 0 || open_group.depth == 0) return end_real();
  if (--open_group.depth != 0) return end_real();
  Group group = std::exchange(open_group, {});
  // As in NCCL, a group with a bad call runs none.
  if (group.result != ncclSuccess && group.result != ncclInProgress) group.shares.clear();
  if (simulation == nullptr) {
    merge(group.result, run(group));
  } else {
    for (const Share& share : group.shares)
      std::ranges::for_each(share.entries, enqueue_real, &Entry::call);
    merge(group.result, end_real());
  }
  for (const auto& [op, comm] : group.destroyed_ops) UNISONO_REAL(ncclRedOpDestroy, op, comm);
  for (const auto& creation : group.creations) merge(group.result, creation.get());
  return group.result;
}

ncclResult_t conclude(std::shared_future<ncclResult_t> work, bool blocks) {
  if (open_group.depth == 0) return blocks ? work.get() : ncclInProgress;
  blocks ? open_group.creations.push_back(std::move(work))
         : merge(open_group.result, ncclInProgress);
  return ncclSuccess;
}

ncclResult_t enqueue(const Call& call) {
  if (depth_in_nccl != 0) return enqueue_real(call);
  const std::shared_ptr<Companion> companion = Companion::of(call.comm);
  if (!companion && call.comm != nullptr)
    say_once("a communicator that was shrunk, grown or revoked runs on NCCL alone");
  start_group();
  ncclResult_t result = companion ? companion->admit() : ncclSuccess;
  const std::shared_ptr<Communicator> comm = companion ? companion->communicator() : nullptr;
  const std::optional<cuda::VendorCall> known = comm ? describe(call, comm->size()) : std::nullopt;
  if (result == ncclSuccess && !known) result = enqueue_real(call);
  if (result == ncclSuccess && known) {
    auto share = std::ranges::find(open_group.shares, companion, &Share::companion);
    if (share == open_group.shares.end())
      share = open_group.shares.insert(share, {companion, comm, call.comm});
    if (std::ranges::count(share->streams, call.stream) == 0) share->streams.push_back(call.stream);
    const bool suits = call.kind <= Kind::reduce_scatter && cuda::suits_kernels(*comm, *known);
    share->entries.push_back({call, *known, suits});
    share->entries.back().call.stream = share->streams[0];
  }
  if (result != ncclInProgress) merge(open_group.result, result);
  return merge(result, end_group(nullptr)), result;
}

// A program may destroy an op as soon as the call that takes it has returned.
ncclResult_t destroy_op(ncclRedOp_t op, ncclComm_t comm) {
  const std::shared_ptr<Companion> companion = Companion::of(comm);
  if (companion && open_group.depth != 0)
    return open_group.destroyed_ops.emplace_back(op, comm), ncclSuccess;
  if (companion) companion->await_work();
  return UNISONO_REAL(ncclRedOpDestroy, op, comm);
}

}  // namespace unisono::nccl
