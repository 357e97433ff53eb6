// The calls of the ranks of one host, read from their flags and stages.
#include "shm/peer_calls.hpp"

#include <cstring>
#include <stdexcept>
#include <tuple>

namespace unisono::internal {
namespace {

class ShmPeerCalls final : public PeerCalls {
 public:
  ShmPeerCalls(Team& team, const Round& round) : team_(team), round_(round) {}

  int size() const override { return team_.size(); }
  int rank_of(int rank) const override { return team_.member().rank_of(rank); }

  CallDescriptor descriptor(int rank) const override {
    if (!descriptors_.empty()) return descriptors_[rank];
    const Flag& flag = round_.flag(rank);
    return {flag.signature, flag.block_bytes, flag.checksum};
  }

  Error refusal(int rank) override {
    PackedError cause;
    std::memcpy(&cause, round_.stage(rank), sizeof(cause));
    return cause.unpack();
  }

  void exchange_details(ConstBytes own) override {
    // After one more round, a faster rank may overwrite the flags of the first.
    std::vector<CallDescriptor> kept(size());
    for (int rank = 0; rank < size(); ++rank) kept[rank] = descriptor(rank);
    descriptors_ = std::move(kept);
    round_ = team_.next_round();
    copy(own, round_.stage(team_.rank()));
    team_.synchronise(round_);
  }

  const std::byte* details_of(int rank) const override { return round_.stage(rank); }

 private:
  Team& team_;
  Round round_;
  std::vector<CallDescriptor> descriptors_;
};

}  // namespace

bool compare_first_flags(Team& team, const Round& round, const Call& call) {
  ShmPeerCalls peers(team, round);
  return team.diagnose(peers, call);
}

void refuse(Team& team, const Call& call) {
  const PackedError cause(*call.refusal);
  const Round round = team.next_round();
  std::memcpy(round.stage(team.rank()), &cause, sizeof(cause));
  team.set_last_algorithm(Algorithm::automatic);  // none runs
  std::ignore = team.meet_first(round, call, Signature::refusing(call), call.block_bytes());
  throw std::logic_error("a refused call was accepted");
}

}  // namespace unisono::internal
