// Runs all_to_all, gather, scatter and permute as sends and receives. Each block crosses the
// network once, from its sender straight to its receiver. In step s, rank r exchanges with rank s -
// r (modulo the size), whose partner in that step is r.
#include "multihost/algo/algorithms.hpp"

namespace unisono::internal {
namespace {

void transfer_within_host(RingMailbox& mailbox, std::span<const Transfer> transfers,
                          Millis timeout) {
  if (transfers.empty()) return;
  BlockingTransfers batch;
  mailbox.post(transfers, timeout, batch);
  mailbox.progress([&] { return batch.done(); }, [] {});
  if (batch.error()) throw Error(*batch.error());
}

}  // namespace

// The steps are taken in batches, all in flight together. All ranks form the same batches.
void run_pairwise(NetContext& net, RingMailbox& mailbox, const Call& call, size_t longest) {
  // Input that a receive would overwrite is first copied aside, into this rank's staging memory.
  constexpr size_t kBatchBytes = kPipelineBytes;
  constexpr size_t kMostStepsAtOnce = 32;
  net.team().set_last_algorithm(Algorithm::direct);
  const int me = net.rank();
  const int ranks = net.map().ranks();
  const bool has_one_input = !call.shape().in.per_rank;
  const size_t chunk = std::min(longest, kBatchBytes);
  const size_t steps_at_once = call.collective == Collective::permute
                                   ? ranks
                                   : std::min(kBatchBytes / chunk, kMostStepsAtOnce);
  std::byte* aside = net.staging().pipeline_memory() + (net.local_rank() * kPipelineBytes);
  std::vector<Transfer> local;
  uint64_t earlier_batches = 0;

  for (size_t offset = 0; offset < longest; offset += chunk) {
    for (int step = 0; step < ranks;) {
      // The only input of a permute is set aside once, before any receive can touch it.
      if (call.overwrites_sent && has_one_input)
        copy(window(call.in.block(me), offset, chunk), aside);
      local.clear();
      bool has_own_step = false;
      for (size_t index = 0; index < steps_at_once && step < ranks; ++index, ++step) {
        const int peer = (step + ranks - me) % ranks;
        has_own_step |= peer == me;
        if (peer == me) continue;
        ConstBytes in = window(call.outgoing(peer), offset, chunk);
        const Bytes out = window(call.destination(peer), offset, chunk);
        if (call.overwrites_sent && !has_one_input) copy(in, aside + (index * chunk));
        if (call.overwrites_sent) in = {aside + (has_one_input ? 0 : index * chunk), in.size()};
        if (net.map().host_of(peer) != net.host()) {
          if (!out.empty()) net.receive(peer, out);
          if (!in.empty()) net.send(peer, in);
          continue;
        }
        if (!out.empty())
          local.push_back(Transfer::recv({out.data(), out.size()}, peer, kCollectiveTag));
        if (!in.empty())
          local.push_back(Transfer::send({in.data(), in.size()}, peer, kCollectiveTag));
      }
      if (const Bytes own = window(call.destination(me), offset, chunk); has_own_step) {
        copy(window(call.outgoing(me), offset, own.size()), own.data(),
             net.team().caching_for(call));
      }
      transfer_within_host(mailbox, local, call.timeout);
      // Unless this batch needs the staging memory, the next one starts before it has ended.
      net.complete(call.overwrites_sent ? net.started()
                                        : std::exchange(earlier_batches, net.started()));
    }
  }
  net.complete();
  if (call.collective == Collective::permute && !call.source)
    std::ranges::fill(call.out.block(me), std::byte{0});
}

}  // namespace unisono::internal
