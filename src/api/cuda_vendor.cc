// The public functions of <unisono/cuda_vendor.hpp>, which restate NCCL's calls as ours.
#include <unisono/cuda_vendor.hpp>

#include "api/access.hpp"
#include "core/token.hpp"

namespace unisono::cuda {
namespace {

using namespace internal;
using Kind = VendorCall::Kind;

static_assert(static_cast<int>(Kind::scatter) == static_cast<int>(Collective::scatter));

// A checked call, but for its buffers' addresses.
Call collective_of(const VendorCall& given, const Communicator& comm) {
  Call call(static_cast<Collective>(given.kind), {}, {}, given.op.value_or(kVendorsOp), given.peer);
  const size_t blocks = call.shape().uneven() ? comm.size() : 1;
  call.in.whole = {nullptr, given.count * blocks, given.dtype};
  call.dtype = given.dtype;
  call.count = given.count;
  call.checksum = scramble(given.count) * (comm.rank() == 0 ? 1 - comm.size() : 1);
  return call;
}

}  // namespace

bool abi3::suits_kernels(const Communicator& comm, const VendorCall& call) {
  const Streams* streams = Access::engine(comm).backend().streams();
  return streams != nullptr && call.kind < Kind::send && call.op &&
         streams->suits_kernels(collective_of(call, comm));
}

Future abi3::supervise(Communicator& comm, std::span<const VendorCall> calls,
                       const Executor& executor, const std::function<void()>& enqueue) {
  if (calls.empty() || !Access::has_stream(executor))
    reject("supervise: it needs at least one call, and on(stream)");
  std::vector<Call> collectives;
  std::vector<Transfer> transfers;
  for (const VendorCall& call : calls) {
    check_rank("root or peer", call.peer, comm.size());
    // NCCL takes a send for its bytes alone.
    const Buffer bytes(nullptr, call.count * size_of(call.dtype), DType::u8);
    if (call.kind == Kind::send) transfers.push_back(Transfer::send(bytes, call.peer));
    if (call.kind == Kind::receive) transfers.push_back(Transfer::recv(bytes, call.peer));
    if (call.kind < Kind::send) collectives.push_back(collective_of(call, comm));
  }
  return Access::engine(comm).supervise({collectives, transfers}, executor, enqueue);
}

}  // namespace unisono::cuda
