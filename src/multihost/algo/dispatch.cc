#include "multihost/algo/dispatch.hpp"

#include "multihost/algo/algorithms.hpp"

namespace unisono::internal {
namespace {

// After an opening that found a difference, all ranks share the details.
class FarWitnesses final : public Witnesses {
 public:
  FarWitnesses(Relay& relay, const Call& call)
      : relay_(relay), call_(call), claims_(gather<Claim>(std::array{claim_of(call)})) {}

  int size() const override { return relay_.map().ranks(); }
  Claim claim(int rank) const override { return claims_[rank]; }

  Error refusal(int rank) override {
    PackedError cause = rank == relay_.rank() ? PackedError(*call_.refusal) : PackedError();
    run(broadcasting(std::as_writable_bytes(std::span(&cause, 1)), rank, relay_.rank(),
                     call_.timeout));
    return cause.unpack();
  }

  void show(std::span<const Traffic> own) override { traffic_ = gather(own); }
  Traffic traffic(int rank, int peer) const override {
    return traffic_[(static_cast<size_t>(rank) * size()) + peer];
  }

 private:
  void run(const Call& call) const {
    run_pipeline(relay_, call, call.block_bytes());
    relay_.settle();
  }

  template <class T>
  std::vector<T> gather(std::span<const T> own) const {
    std::vector<T> all(own.size() * size());
    run(gathering(Collective::all_gather, std::as_bytes(own),
                  std::as_writable_bytes(std::span(all)), call_.timeout));
    return all;
  }

  Relay& relay_;
  const Call& call_;
  std::vector<Claim> claims_;
  std::vector<Traffic> traffic_;
};

}  // namespace

void Runner::run(const Call& call) {
  Member& member = relay_.team().member();
  member.throw_if_failed();
  relay_.set_timeout(call.timeout);
  std::atomic<bool>& in_call = relay_.depot().dossier(member.rank()).in_call;
  in_call = true;
  try {
    attempt(call);
    in_call = false;
  } catch (const Rejection&) {
    in_call = false;
    throw;
  } catch (...) {
    if (!member.failed()) member.fail(blame(member.current_call(), member.rank(), current_error()));
    throw member.failure();
  }
}

void Runner::attempt(const Call& call) {
  const Summary summary = opening_.run(call);
  const size_t longest = summary.claim.block_bytes;
  if (summary.agrees == 0) {
    FarWitnesses witnesses(relay_, call);
    settle_differences(relay_.team(), witnesses, call);
  }
  const bool is_done = longest == 0 || (summary.agrees != 0 && summary.has_inputs != 0);
  algorithm_ = is_done             ? Algorithm::one_shot
               : is_personal(call) ? Algorithm::direct
                                   : Algorithm::two_shot;
  if (!is_done && !is_personal(call)) run_pipeline(relay_, call, longest);
  relay_.settle();
  if (!is_done && is_personal(call)) run_pairwise(relay_, mailbox_, call, longest);
}

}  // namespace unisono::internal
