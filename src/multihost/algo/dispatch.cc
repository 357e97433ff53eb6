// Runs a collective across hosts. Recursive doubling checks the call and completes a small one. A
// large call then goes on to the pairwise or the pipelined algorithm.
#include "multihost/algo/algorithms.hpp"

namespace unisono::internal {
namespace {

// Gives every rank the details of all ranks' calls, once recursive doubling has found that they
// differ.
class NetPeerCalls final : public PeerCalls {
 public:
  NetPeerCalls(NetContext& net, const Call& call)
      : net_(net),
        call_(call),
        descriptors_(gather<CallDescriptor>(std::array{descriptor_of(call)})) {}

  int size() const override { return net_.map().ranks(); }
  CallDescriptor descriptor(int rank) const override { return descriptors_[rank]; }

  Error refusal(int rank) override {
    PackedError cause = rank == net_.rank() ? PackedError(*call_.refusal) : PackedError();
    run(make_broadcast(std::as_writable_bytes(std::span(&cause, 1)), rank, net_.rank(),
                       call_.timeout));
    return cause.unpack();
  }

  void exchange_details(ConstBytes own) override { details_ = gather(own); }

  const std::byte* details_of(int rank) const override {
    return &details_[details_.size() / size() * rank];
  }

 private:
  void run(const Call& call) const {
    run_pipeline(net_, call, call.block_bytes());
    net_.confirm_delivery();
  }

  template <class T>
  std::vector<T> gather(std::span<const T> own) const {
    std::vector<T> all(own.size() * size());
    run(make_all_gather(Collective::all_gather, std::as_bytes(own),
                        std::as_writable_bytes(std::span(all)), call_.timeout));
    return all;
  }

  NetContext& net_;
  const Call& call_;
  std::vector<CallDescriptor> descriptors_;
  std::vector<std::byte> details_;
};

void run_phases(NetContext& net, RecursiveDoubling& doubling, RingMailbox& mailbox,
                const Call& call) {
  const SummaryHeader summary = doubling.run(call);
  const size_t longest = summary.descriptor.block_bytes;
  if (summary.agrees == 0) {
    NetPeerCalls peers(net, call);
    net.team().diagnose(peers, call);
  }
  const bool is_done = longest == 0 || (summary.agrees != 0 && summary.has_inputs != 0);
  if (!is_done && is_pairwise(call)) run_pairwise(net, mailbox, call, longest);
  if (!is_done && !is_pairwise(call)) run_pipeline(net, call, longest);
  net.confirm_delivery();
}

}  // namespace

void run_across_hosts(NetContext& net, RecursiveDoubling& doubling, RingMailbox& mailbox,
                      const Call& call) {
  Member& member = net.team().member();
  member.throw_if_failed();
  net.set_timeout(call.timeout);
  std::atomic<bool>& in_call = net.staging().known_state(member.rank()).in_call;
  in_call = true;
  try {
    run_phases(net, doubling, mailbox, call);
    in_call = false;
  } catch (const Rejection&) {
    in_call = false;
    throw;
  } catch (...) {
    net.withdraw();
    if (!member.failed()) member.fail(blame(member.current_call(), member.rank(), current_error()));
    throw member.failure();
  }
}

}  // namespace unisono::internal
