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

// The ranks of a call with lists may have blocks of any size, and some may be idle. Their choice
// must not depend on that, or they would differ in every call. With a root, only that rank has one.
bool has_lists(const Call& call) {
  return (call.in.list || call.out.list) && !call.shape().rooted();
}

bool can_be_direct(const Team& team, const Call& call) {
  return !call.overwrites_sent && call.custom == nullptr &&
         (team.member().in_one_process() || team.heap().covers(call));
}

bool fits_a_flag(const Team& team, const Call& call, size_t block_bytes) {
  const size_t blocks = call.shape().in.per_rank ? team.size() : 1;
  return block_bytes * blocks <= sizeof(Flag::payload) && call.custom == nullptr;
}

struct Row {
  Algorithm algorithm;
  bool (*can)(const Team&, const Call&);
  bool (*suits)(const Team&, const Call&);
};

constexpr auto kAlways = [](const Team&, const Call&) { return true; };

// Direct and two-shot each pay for a second meeting in order to move less data than one-shot.
bool pays_for_a_meeting(const Team& team, size_t block_bytes) {
  return block_bytes * team.size() > 2 * kMeetingBytes;
}

// On two ranks, two-shot moves as many cache lines as one-shot, and saves only half of the
// arithmetic.
constexpr auto kPaysForTwoShots = [](const Team& team, const Call& call) {
  if (team.levels() != nullptr) return true;
  return team.size() == 2 ? call.block_bytes() > 4 * kMeetingBytes
                          : pays_for_a_meeting(team, call.block_bytes());
};

// Out of place, a direct reduction makes each rank take back the lines of its input that peers have
// read, and fetch the lines of its output that peers have written. Staging passes the same lines to
// and fro, which is faster until the buffers outgrow the caches.
constexpr auto kSuitsDirect = [](const Team& team, const Call& call) {
  if (!pays_for_a_meeting(team, call.block_bytes()))
    return has_lists(call) && team.suited_lists == Algorithm::direct;
  if (!is_reduced_whole(call) || team.size() == 1) return true;
  if (team.levels() != nullptr) return false;
  return call.collective == Collective::reduce || call.in.whole.data() == call.out.whole.data() ||
         team.caching_for(call) == Caching::streamed;
};

constexpr std::array kTable = {
    Row{Algorithm::inlined,
        [](const Team& team, const Call& call) {
          return fits_a_flag(team, call, call.block_bytes());
        },
        [](const Team& team, const Call& call) {
          return (!has_lists(call) || team.suited_lists == Algorithm::inlined) &&
                 (team.levels() == nullptr || !is_reduced_whole(call));
        }},
    Row{Algorithm::direct, can_be_direct, kSuitsDirect},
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

void remember_choice(Team& team, const Call& call, Algorithm algorithm) {
  if (!has_lists(call)) return;
  const size_t longest = team.longest_block();
  const bool is_direct = algorithm == Algorithm::direct && pays_for_a_meeting(team, longest);
  team.suited_lists = is_direct                          ? Algorithm::direct
                      : fits_a_flag(team, call, longest) ? Algorithm::inlined
                                                         : Algorithm::one_shot;
}

Algorithm fall_back(const Team& team, const Call& call, int failures) {
  if (failures == 1 && call.shape().uneven() && can_be_direct(team, call) &&
      team.member().options().algorithm == Algorithm::automatic)
    return Algorithm::direct;
  return is_reduced_whole(call) ? Algorithm::two_shot : Algorithm::one_shot;
}

}  // namespace unisono::internal
