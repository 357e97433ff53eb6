// Which algorithm runs a call: the first row of the table that can, and suits it.
#include <array>

#include "local/algorithms.hpp"

namespace unisono::internal {
namespace {

// A meeting costs about as much as reading this much from another core.
constexpr size_t kMeetingBytes = 2048;

bool is_reduced_whole(const Call& call) {
  return call.shape().reduces && !call.shape().in.per_rank;
}

// Pulling saves the copy into the stage, which is dear between cores that share no cache. It costs
// a system call and the pinning of each page. Where many ranks read one input, they would share
// that copy, and would fight over those pages.
bool is_worth_pulling(const Team& team, const Call& call) {
  constexpr size_t kSystemCallBytes = 16 * kMeetingBytes;
  constexpr int kMostReaders = 3;
  const Shape& shape = call.shape();
  const bool has_few_readers = shape.in.per_rank || call.collective == Collective::permute ||
                               team.size() - 1 <= kMostReaders;
  const Algorithm preferred = team.member().options().algorithm;
  if (preferred != Algorithm::automatic && preferred != Algorithm::direct) return false;
  return !shape.reduces && !shape.out.root_only && has_few_readers && team.may_pull() &&
         call.block_bytes() >= kSystemCallBytes;
}

struct Row {
  Algorithm algorithm;
  bool (*can)(const Team&, const Call&);
  bool (*suits)(const Team&, const Call&);
};

constexpr auto kAlways = [](const Team&, const Call&) { return true; };

// Direct and two-shot each spend a second meeting to move less than one-shot does.
constexpr auto kPaysForAMeeting = [](const Team& team, const Call& call) {
  return call.block_bytes() * team.size() > 2 * kMeetingBytes;
};

constexpr std::array kTable = {
    Row{Algorithm::inlined,
        [](const Team& team, const Call& call) {
          const size_t blocks = call.shape().in.per_rank ? team.size() : 1;
          return call.block_bytes() * blocks <= sizeof(Flag::payload);
        },
        kAlways},
    Row{Algorithm::direct,
        [](const Team& team, const Call& call) {
          return !call.overwrites_sent &&
                 (team.member().in_one_process() || team.heap().covers(call) ||
                  is_worth_pulling(team, call));
        },
        kPaysForAMeeting},
    Row{Algorithm::two_shot, [](const Team&, const Call& call) { return is_reduced_whole(call); },
        kPaysForAMeeting},
    Row{Algorithm::one_shot, kAlways, kAlways},
};

// By recursion, so that the rows are inlined.
template <size_t kIndex = 0>
Algorithm first_that_suits(const Team& team, const Call& call) {
  constexpr Row kRow = kTable[kIndex];
  if constexpr (kIndex + 1 < kTable.size()) {
    if (!kRow.suits(team, call) || !kRow.can(team, call))
      return first_that_suits<kIndex + 1>(team, call);
  }
  return kRow.algorithm;
}

}  // namespace

Algorithm choose_algorithm(const Team& team, const Call& call) {
  const Algorithm preferred = team.member().options().algorithm;
  if (preferred != Algorithm::automatic) {
    for (const Row& row : kTable) {
      if (row.algorithm == preferred && row.can(team, call)) return preferred;
    }
  }
  return first_that_suits(team, call);
}

Algorithm common_algorithm(const Call& call) {
  return is_reduced_whole(call) ? Algorithm::two_shot : Algorithm::one_shot;
}

}  // namespace unisono::internal
