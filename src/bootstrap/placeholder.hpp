// `unisono inspect` finds a group by its segment. A placeholder stands in while the ranks arrive.
#pragma once

#include <span>

#include "bootstrap/attempt.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "shm/segment.hpp"

namespace unisono::internal {

// Shows `ranks` as absent. Returns null if there is no room for so many.
inline std::shared_ptr<Segment> make_placeholder(const Attempt& attempt,
                                                 std::span<const int> ranks) {
  std::shared_ptr<Segment> segment;
  caught([&] {
    segment =
        Segment::create(SegmentSpec::for_ranks(static_cast<int>(ranks.size())), Sharing::threads);
    segment->header().size = attempt.size;
    write_text(attempt.options.name, segment->state_of(0).group_name);
    for (int index = 0; index < segment->size(); ++index) {
      segment->state_of(index).rank = ranks[index];
      segment->state_of(index).job_rank = job_rank_of(attempt.options, ranks[index]);
    }
  });
  return segment;
}

inline void show_as_joined(const std::shared_ptr<Segment>& placeholder, int index, ProcessId id) {
  if (!placeholder) return;
  RankState& state = placeholder->state_of(index);
  state.id = id;
  state.activity.joined_at = Clock::now().time_since_epoch().count();
  state.presence = Presence::joined;
}

// Shows a rank that waits for the root, or for the store. Nobody else knows of it yet.
class WaitingRank {
 public:
  explicit WaitingRank(const Attempt& attempt) : attempt_(attempt) {}

  void show_if_late() {
    if (placeholder_ || attempt_.rank == 0 || !late_.expired()) return;
    placeholder_ = make_placeholder(attempt_, std::array{0, attempt_.rank});
    show_as_joined(placeholder_, 1, ProcessId::own());
  }
  void hide() { placeholder_.reset(); }

 private:
  const Attempt& attempt_;
  Deadline late_{Millis(200)};
  std::shared_ptr<Segment> placeholder_;
};

}  // namespace unisono::internal
