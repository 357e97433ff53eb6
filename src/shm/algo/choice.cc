// Chooses the algorithm for a call: the first row of a table that both can run the call and suits
// its size.
#include <array>

#include "shm/algo/algorithms.hpp"

namespace unisono::internal {
namespace {

// A meeting costs about as much as reading this much from another core.
constexpr size_t kMeetingBytes = 2048;

bool is_reduced_whole(const Call& call) {
  return call.shape().reduces && !call.shape().in.per_rank;
}

struct Row {
  Algorithm algorithm;
  bool (*can)(const Team&, const Call&);
  bool (*suits)(const Team&, const Call&);
};

constexpr auto kAlways = [](const Team&, const Call&) { return true; };

// Direct and two-shot each pay for a second meeting in order to move less data than one-shot.
constexpr auto kPaysForAMeeting = [](const Team& team, const Call& call) {
  return call.block_bytes() * team.size() > 2 * kMeetingBytes;
};

// On two ranks, two-shot moves as many cache lines as one-shot, and saves only half of the
// arithmetic.
constexpr auto kPaysForTwoShots = [](const Team& team, const Call& call) {
  return team.size() == 2 ? call.block_bytes() > 4 * kMeetingBytes : kPaysForAMeeting(team, call);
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
                 (team.member().in_one_process() || team.heap().covers(call));
        },
        kPaysForAMeeting},
    Row{Algorithm::two_shot, [](const Team&, const Call& call) { return is_reduced_whole(call); },
        kPaysForTwoShots},
    Row{Algorithm::one_shot, kAlways, kAlways},
};

// Walks the table by template recursion, so that the rows' functions are inlined.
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
