// A group's calls are held back until it ends. Then our kernels take theirs, and the rest go to
// NCCL as one group, under supervision. Collectives thus come before sends, as they do within NCCL.
#include "calls.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "companion.hpp"

namespace unisono::nccl {
namespace {

// One communicator's calls in a group.
struct Share {
  std::shared_ptr<Companion> companion;
  std::shared_ptr<Communicator> communicator;
  std::vector<Call> calls = {};
  std::vector<cuda::VendorCall> descriptions = {};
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

Future reduce_on_kernels(Communicator& comm, const Call& call, const cuda::VendorCall& known) {
  const size_t blocks = call.kind == Kind::reduce_scatter ? comm.size() : 1;
  const ConstBuffer in(call.in, call.count * blocks, known.dtype);
  const Buffer out(call.out, call.count, known.dtype);
  const Op op = known.op.value();
  if (call.kind == Kind::reduce) return comm.reduce(in, out, call.peer, op, on(call.stream));
  if (call.kind == Kind::all_reduce) return comm.all_reduce(in, out, op, on(call.stream));
  return comm.reduce_scatter(in, out, op, on(call.stream));
}

// Runs the calls that suit our kernels, and leaves the others in the share.
ncclResult_t run_kernels(Share& share) try {
  Share rest{share.companion, share.communicator};
  for (size_t i = 0; i < share.calls.size(); ++i) {
    const Call& call = share.calls[i];
    const cuda::VendorCall& known = share.descriptions[i];
    if (call.kind <= Kind::reduce_scatter && cuda::suits_kernels(*share.communicator, known)) {
      share.companion->note_call(reduce_on_kernels(*share.communicator, call, known), call.stream);
    } else {
      rest.calls.push_back(call);
      rest.descriptions.push_back(known);
    }
  }
  share = std::move(rest);
  return ncclSuccess;
} catch (const Error& error) {
  share.calls.clear();
  return share.companion->tell(error);
}

// Gives the shares' calls to NCCL, in this thread's open group of NCCL's, and ends that.
ncclResult_t run_real(std::span<const Share> shares) {
  ncclResult_t result = ncclSuccess;
  for (const Share& share : shares) {
    for (const Call& call : share.calls) merge(result, enqueue_real(call));
  }
  merge(result, UNISONO_REAL(ncclGroupEnd));
  if (result != ncclInProgress || shares.empty()) return result;
  result = ncclSuccess;
  for (const Share& share : shares) merge(result, share.companion->await_real(share.calls[0].comm));
  return result;
}

// The same, with each share from `next` on under its communicator's supervision. NCCL makes a
// group's streams wait for each other, so one stands for all.
ncclResult_t run_supervised(std::span<const Share> shares, size_t next = 0) {
  if (next == shares.size()) return run_real(shares);
  const Share& share = shares[next];
  cudaStream_t stream = share.calls[0].stream;
  std::optional<ncclResult_t> result;
  const auto enqueue = [&] {
    result = run_supervised(shares, next + 1);
    if (result != ncclSuccess) throw Error(Code::system, last_error(share.calls[0].comm));
  };
  try {
    share.companion->note_call(
        cuda::supervise(*share.communicator, share.descriptions, on(stream), enqueue), stream);
    // NCCL gives no error for a call that was cut short as it connected.
    return share.companion->failure_if_any();
  } catch (const Error& error) {
    if (!result) UNISONO_REAL(ncclGroupEnd);
    const ncclResult_t ours = share.companion->tell(error);
    return error.code() == Code::system && result && result != ncclSuccess ? *result : ours;
  }
}

ncclResult_t run(Group& group) {
  ncclResult_t result = ncclSuccess;
  for (Share& share : group.shares) merge(result, run_kernels(share));
  std::erase_if(group.shares, [](const Share& share) { return share.calls.empty(); });
  const auto must_block = [](const Share& share) {
    return share.companion->is_blocking || share.calls[0].stream == cudaStreamPerThread;
  };
  if (group.shares.empty() || !group.destroyed_ops.empty() ||
      std::ranges::any_of(group.shares, must_block)) {
    return merge(result, run_supervised(group.shares)), result;
  }

  // NCCL may have to wait for a peer, which a non-blocking call must not.
  merge(result, UNISONO_REAL(ncclGroupEnd));
  const auto work = on_own_thread([shares = group.shares]() mutable {
    const std::vector<Share> own = std::move(shares);  // let go before the work counts as done
    for (const Share& share : own) share.companion->await_real(share.calls[0].comm);
    UNISONO_REAL(ncclGroupStart);
    return run_supervised(own);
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
  if (depth_in_nccl != 0 || open_group.depth == 0 || --open_group.depth != 0) return end_real();
  Group group = std::exchange(open_group, {});
  // As in NCCL, a group with a bad call runs none.
  if (group.result != ncclSuccess && group.result != ncclInProgress) group.shares.clear();
  if (simulation == nullptr) {
    merge(group.result, run(group));
  } else {
    for (const Share& share : group.shares) std::ranges::for_each(share.calls, enqueue_real);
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
    say_once("a communicator from ncclCommShrink or ncclCommGrow runs on NCCL alone");
  start_group();
  ncclResult_t result = companion ? companion->admit() : ncclSuccess;
  const std::shared_ptr<Communicator> comm = companion ? companion->communicator() : nullptr;
  const std::optional<cuda::VendorCall> known = comm ? describe(call, comm->size()) : std::nullopt;
  if (result == ncclSuccess && !known) result = enqueue_real(call);
  if (result == ncclSuccess && known) {
    auto share = std::ranges::find(open_group.shares, companion, &Share::companion);
    if (share == open_group.shares.end())
      share = open_group.shares.insert(share, {companion, comm});
    share->calls.push_back(call);
    share->descriptions.push_back(*known);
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
