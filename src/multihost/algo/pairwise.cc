// Runs all_to_all, gather, scatter and permute as sends and receives. Each block crosses the
// network once, from its sender straight to its receiver. In step s, rank r exchanges with rank s -
// r (modulo the size), whose partner in that step is r.
#include "multihost/algo/algorithms.hpp"

namespace unisono::internal {

void run_pairwise(const NetContext& net, Mailbox& mailbox, const Call& call, size_t longest) {
  // Input that a receive would overwrite is first copied aside, at most this many bytes at a time.
  constexpr size_t kAsideBytes = 1 << 20;
  net.team().set_last_algorithm(Algorithm::direct);
  const int me = net.rank();
  const int ranks = net.map().ranks();
  const bool has_one_input = !call.shape().in.per_rank;
  const size_t chunk = std::min(longest, kAsideBytes);
  const size_t steps_at_once = has_one_input ? ranks : std::min<size_t>(kAsideBytes / chunk, ranks);
  std::vector<std::byte> aside(call.overwrites_sent ? chunk * (has_one_input ? 1 : steps_at_once)
                                                    : 0);
  std::vector<Transfer> transfers;

  for (size_t offset = 0; offset < longest; offset += chunk) {
    for (int step = 0; step < ranks;) {
      transfers.clear();
      for (size_t index = 0; index < steps_at_once && step < ranks; ++index, ++step) {
        const int peer = (step + ranks - me) % ranks;
        ConstBytes in = window(call.outgoing(peer), offset, chunk);
        const Bytes out = window(call.destination(peer), offset, chunk);
        if (peer == me) {
          copy(in.first(out.size()), out.data());
          continue;
        }
        if (call.overwrites_sent) {
          std::byte* place = &aside[has_one_input ? 0 : index * chunk];
          copy(in, place);
          in = {place, in.size()};
        }
        if (!out.empty())
          transfers.push_back(Transfer::recv({out.data(), out.size()}, peer, kCollectiveTag));
        if (!in.empty())
          transfers.push_back(Transfer::send({in.data(), in.size()}, peer, kCollectiveTag));
      }
      if (transfers.empty()) continue;
      BlockingTransfers batch;
      mailbox.post(transfers, call.timeout, batch);
      mailbox.progress([&] { return batch.done(); });
      if (batch.error()) throw Error(*batch.error());
    }
  }
  if (call.collective == Collective::permute && !call.source)
    std::ranges::fill(call.out.block(me), std::byte{0});
}

}  // namespace unisono::internal
