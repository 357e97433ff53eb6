// The agreement on a shrink's survivors on one host, which takes one compare-and-swap. A rank that
// is ready to decide writes its list of survivors to its own RankState, and then tries to claim
// Header::first_to_decide. All ranks adopt the list of the first claim, and a rank that dies on the
// way never leaves a half-written decision.
#include "shm/survivors.hpp"

#include <fmt/format.h>

namespace unisono::internal {
namespace {

struct ShrinkCallers {
  std::bitset<kMaxRanksPerHost> callers = {};
  std::vector<int> absent = {};  // not gone, and not in shrink()
  bool more_may_call = false;
};

ShrinkCallers count_callers(Member& member) {
  member.check_lifelines();
  ShrinkCallers count;
  for (int rank = 0; rank < member.local_size(); ++rank) {
    if (member.is_gone(rank)) continue;
    const Shrinking state = member.segment().state_of(rank).shrinking;
    count.callers[rank] = state == Shrinking::called;
    if (state != Shrinking::called) count.absent.push_back(rank);
    count.more_may_call |= state == Shrinking::not_yet;
  }
  return count;
}

}  // namespace

Error left_out_error(int rank) {
  return {Code::aborted,
          fmt::format("shrink: the others have formed their group without rank {}, which came too "
                      "late or could not be reached",
                      rank),
          {rank}};
}

Error no_majority_error(int rank, std::vector<int> absent) {
  const std::string names = absent.empty() ? "the others" : name_ranks(absent);
  return {Code::aborted,
          fmt::format("shrink: rank {} found no majority without {}, not known to be dead but "
                      "late or out of reach",
                      rank, names),
          std::move(absent)};
}

std::vector<int> agree_on_survivors(Member& member, const Options& options) {
  Header& header = member.segment().header();
  // A time-out is not an error here: it is the moment to decide without the absent ranks.
  SupervisedWait wait(member.rank(), options.timeout, options);
  const auto decide = [&] {
    if (is_interrupted(options)) throw interruption(member.rank());
    const ShrinkCallers count = count_callers(member);
    if (count.more_may_call &&
        !wait.check_deadline([&] { return Absence{"shrink", count.absent}; }))
      return;
    if (count.callers.count() > count.absent.size()) {
      member.state().survivors = count.callers;
      uint32_t nobody = 0;
      header.first_to_decide.compare_exchange_strong(nobody, member.local_rank() + 1);
      header.bell.ring();
    }
    if (header.first_to_decide == 0) throw no_majority_error(member.rank(), count.absent);
  };
  // The last rank to call shrink() finds all the others there, and decides without waiting.
  if (header.first_to_decide == 0) decide();
  await_slowly(header.bell, nullptr, [&] { return header.first_to_decide != 0; }, decide);

  const auto& chosen =
      member.segment().state_of(static_cast<int>(header.first_to_decide) - 1).survivors;
  if (!chosen[member.local_rank()]) throw left_out_error(member.rank());
  std::vector<int> survivors;
  for (int rank = 0; rank < member.local_size(); ++rank) {
    if (chosen[rank]) survivors.push_back(rank);
  }
  return survivors;
}

}  // namespace unisono::internal
