// The agreement on a shrink's survivors on one host, which takes one compare-and-swap. A rank that
// is ready to decide writes its list of survivors to its own RankState, and then tries to claim
// Header::first_to_decide. All ranks adopt the list of the first claim, and a rank that dies on the
// way never leaves a half-written decision.
#include "elastic/survivors.hpp"

#include <fmt/format.h>

namespace unisono::internal {
namespace {

using LocalRanks = std::bitset<kMaxRanksPerHost>;

std::vector<int> ranks_in(const LocalRanks& set, const Member& member) {
  std::vector<int> ranks;
  for (int rank = 0; rank < member.local_size(); ++rank) {
    if (set[rank]) ranks.push_back(rank);
  }
  return ranks;
}

struct ShrinkCallers {
  LocalRanks callers = {};
  std::vector<int> absent = {};  // not in shrink(), and not gone as a plain member
  bool more_may_call = false;
  std::optional<Error> conflict = {};
};

ShrinkCallers count_callers(Member& member, const GoneList& gone) {
  member.check_lifelines();
  ShrinkCallers count;
  for (int rank = 0; rank < member.local_size(); ++rank) {
    if (gone.names(rank)) continue;
    const RankState& other = member.segment().state_of(rank);
    const Shrinking state = other.shrinking;
    // The list of a rank that has gone still counts, since that rank may have ended over it.
    if (state != Shrinking::not_yet && other.named_gone != member.state().named_gone) {
      count.conflict = gone.conflict_error({rank, ranks_in(other.named_gone, member)});
      break;
    }
    if (member.is_gone(rank)) {
      if (other.commitment != Commitment::member) count.absent.push_back(rank);
      continue;
    }
    count.callers[rank] = state == Shrinking::called;
    if (state != Shrinking::called) count.absent.push_back(rank);
    count.more_may_call |= state == Shrinking::not_yet;
  }
  return count;
}

void propose_survivors(const Member& member, const LocalRanks& survivors) {
  Header& header = member.segment().header();
  member.state().survivors = survivors;
  uint32_t nobody = 0;
  header.first_to_decide.compare_exchange_strong(nobody, member.local_rank() + 1);
  header.bell.ring();
}

// The list of the first claim. Throws if this rank is not in it.
const LocalRanks& adopt_survivors(const Member& member) {
  const auto first = static_cast<int>(member.segment().header().first_to_decide) - 1;
  const LocalRanks& chosen = member.segment().state_of(first).survivors;
  if (!chosen[member.local_rank()]) throw left_out_error(member.rank());
  return chosen;
}

}  // namespace

Error left_out_error(int rank) {
  return {Code::aborted,
          fmt::format("shrink: the others have formed their group without rank {}, which came too "
                      "late, could not be reached, or was named as gone",
                      rank),
          {rank}};
}

Error no_majority_error(int rank, std::vector<int> absent) {
  const std::string names = absent.empty() ? "the others" : name_ranks(absent);
  return {Code::aborted,
          fmt::format("shrink: rank {} found no majority without {}, which may be late or out of "
                      "reach, or may have gone on in another group",
                      rank, names),
          std::move(absent)};
}

void publish_gone(const Member& member, const GoneList& gone) {
  for (const int rank : gone.ranks) member.state().named_gone[rank] = true;
}

std::vector<int> agree_on_survivors(Member& member, const GoneList& gone, const Options& options) {
  Header& header = member.segment().header();
  // A time-out is not an error here: it is the moment to decide without the absent ranks.
  SupervisedWait wait(member.rank(), options.timeout, options);
  const auto decide = [&] {
    if (is_interrupted(options)) throw interruption(member.rank());
    const ShrinkCallers count = count_callers(member, gone);
    if (count.conflict && header.first_to_decide == 0) throw Error(*count.conflict);
    if (count.conflict) return;
    if (count.more_may_call &&
        !wait.check_deadline([&] { return Absence{"shrink", count.absent}; }))
      return;
    if (count.callers.count() > count.absent.size()) propose_survivors(member, count.callers);
    if (header.first_to_decide == 0) throw no_majority_error(member.rank(), count.absent);
  };
  // The last rank to call shrink() finds all the others there, and decides without waiting.
  if (header.first_to_decide == 0) decide();
  await_slowly(header.bell, nullptr, [&] { return header.first_to_decide != 0; }, decide);
  return ranks_in(adopt_survivors(member), member);
}

void claim_host_for(const Member& member, std::span<const int> survivors) {
  LocalRanks own;
  for (const int rank : survivors) {
    if (const std::optional<int> local = member.local_rank_of(rank)) own[*local] = true;
  }
  propose_survivors(member, own);
  adopt_survivors(member);
}

}  // namespace unisono::internal
