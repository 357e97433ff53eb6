// A split in three steps: say who goes where, create and deliver each new segment, take seats.
// Each step ends in a round of the parent, which also carries any rank's failure to all.
#include "bootstrap/split.hpp"

#include <algorithm>

#include "bootstrap/host_backend.hpp"
#include "net/descriptor_passing.hpp"
#include "shm/algo/algorithms.hpp"

namespace unisono::internal {
namespace {

struct Wish {
  int color;
  int key;
  JoinToken inbox;
};

}  // namespace

std::unique_ptr<LocalBackend> split_team(Team& team, int color, int key, const Options& options,
                                         const Error* refusal) {
  const auto is_near = [&](int rank) { return team.member().shares_process_with(rank); };

  const Steps steps = steps_of(team, Collective::split);
  std::optional<Inbox> inbox;
  const std::vector<Wish> wishes = steps.gather([&] {
    if (refusal != nullptr) throw Error(*refusal);
    if (color != no_color && !team.member().in_one_process()) inbox.emplace();
    return Wish{color, key, inbox ? inbox->token() : JoinToken()};
  });

  std::vector<int> ranks;
  std::shared_ptr<Segment> segment;
  const std::vector<SegmentSpec> specs = steps.gather([&] {
    ranks = ranks_of_color(wishes, color);
    if (ranks.empty() || ranks[0] != team.rank()) return SegmentSpec();
    const bool threads = std::ranges::all_of(ranks, is_near);
    segment = Segment::create(SegmentSpec::for_ranks(static_cast<int>(ranks.size())),
                              threads ? Sharing::threads : Sharing::processes);
    for (const int rank : ranks) {
      if (!is_near(rank)) deliver(wishes[rank].inbox, segment->memory());
    }
    return segment->spec();
  });

  std::unique_ptr<LocalBackend> child;
  steps.together([&] {
    if (ranks.empty()) return;
    const auto rank = static_cast<int>(std::ranges::find(ranks, team.rank()) - ranks.begin());
    child = std::make_unique<LocalBackend>(
        Segment::open(specs[ranks[0]], inbox ? inbox->collect() : Fd()), rank, options);
  });
  if (child) child->start();
  return child;
}

}  // namespace unisono::internal
