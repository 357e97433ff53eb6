// On one host, agreeing takes one compare-and-swap. A rank that has seen enough writes its list of
// survivors in its own seat, and then claims the header. The first descriptor counts for all, and a
// rank that dies on the way leaves nothing half done.
#include "bootstrap/shrink.hpp"

#include <algorithm>

namespace unisono::internal {
namespace {

struct Count {
  std::bitset<kMaxRanksPerHost> callers = {};
  std::vector<int> absent = {};  // neither gone nor calling
  bool more_may_call = false;
};

Count count_callers(Member& member) {
  member.check_lifelines();
  Count count;
  for (int rank = 0; rank < member.local_size(); ++rank) {
    if (member.is_gone(rank)) continue;
    const Shrinking state = member.segment().state_of(rank).shrinking;
    count.callers[rank] = state == Shrinking::called;
    if (state != Shrinking::called) count.absent.push_back(rank);
    count.more_may_call |= state == Shrinking::not_yet;
  }
  return count;
}

// Whether the rank of an old seat will never take a new one, and how it then counts.
std::optional<Presence> fate_of_latecomer(const RankState& old) {
  if (const Presence presence = old.presence; presence > Presence::joined) return presence;
  return old.shrinking == Shrinking::withdrawn ? std::optional(Presence::left) : std::nullopt;
}

}  // namespace

Error left_out(int rank) {
  return {Code::aborted,
          fmt::format("shrink: the others have formed their group without rank {}, which came too "
                      "late or could not be reached",
                      rank),
          {rank}};
}

Error no_majority(int rank, std::vector<int> absent) {
  const std::string names = absent.empty() ? "the others" : name_ranks(absent);
  return {Code::aborted,
          fmt::format("shrink: rank {} found no majority without {}, not known to be dead but "
                      "late or out of reach",
                      rank, names),
          std::move(absent)};
}

std::vector<int> agree_on_survivors(Member& member, const Options& options) {
  Header& header = member.segment().header();
  Patience patience(member.local_rank(), options.timeout, options.warn_after);
  const auto decide = [&] {
    if (is_interrupted(options)) throw interruption(member.local_rank());
    const Count count = count_callers(member);
    if (count.more_may_call && !patience.check([&] { return Absence{"shrink", count.absent}; }))
      return;
    if (count.callers.count() > count.absent.size()) {
      member.state().survivors = count.callers;
      uint32_t nobody = 0;
      header.first_to_decide.compare_exchange_strong(nobody, member.local_rank() + 1);
      header.bell.ring();
    }
    if (header.first_to_decide == 0) throw no_majority(member.local_rank(), count.absent);
  };
  // The last to call finds everyone there.
  if (header.first_to_decide == 0) decide();
  await(header.bell, Spin::no, [&] { return header.first_to_decide != 0; }, decide);

  const auto& chosen =
      member.segment().state_of(static_cast<int>(header.first_to_decide) - 1).survivors;
  if (!chosen[member.local_rank()]) throw left_out(member.local_rank());
  std::vector<int> survivors;
  for (int rank = 0; rank < member.local_size(); ++rank) {
    if (chosen[rank]) survivors.push_back(rank);
  }
  return survivors;
}

std::unique_ptr<LocalBackend> seat_survivors(Member& member, std::span<const int> survivors,
                                             const Options& options) {
  std::vector<int> old_seats;
  std::vector<int> numbers;
  for (int number = 0; number < std::ssize(survivors); ++number) {
    if (const std::optional<int> seat = member.local_rank_of(survivors[number])) {
      old_seats.push_back(*seat);
      numbers.push_back(number);
    }
  }
  const auto seats = static_cast<int>(old_seats.size());
  const auto own =
      static_cast<int>(std::ranges::find(old_seats, member.local_rank()) - old_seats.begin());
  std::unique_ptr<LocalBackend> backend;
  const auto cause = caught([&] {
    backend = std::make_unique<LocalBackend>(member.segment().successor(seats), own, options);
  });
  if (cause) throw blame("shrink", member.rank(), *cause);
  Member& next = backend->member();
  if (seats < std::ssize(survivors))
    next.become_part_of(static_cast<int>(survivors.size()), numbers);

  const auto absent = [&] {
    std::vector<int> ranks;
    for (int seat = 0; seat < seats; ++seat) {
      if (next.segment().state_of(seat).presence == Presence::absent)
        ranks.push_back(numbers[seat]);
    }
    return ranks;
  };
  Patience patience(next.rank(), options.timeout, options.warn_after);
  const auto patrol = [&] {
    member.check_lifelines();
    for (int seat = 0; seat < seats; ++seat) {
      Presence empty = Presence::absent;
      if (const auto fate = fate_of_latecomer(member.segment().state_of(old_seats[seat])))
        next.segment().state_of(seat).presence.compare_exchange_strong(empty, *fate);
    }
    next.poll_interrupt();
    if (const auto late = patience.check([&] { return Absence{"shrink", absent()}; }))
      next.fail(*late);
  };
  Doorbell& bell = next.segment().header().bell;
  bell.ring();
  await(bell, Spin::no, [&] { return absent().empty() || next.failed(); }, patrol);
  backend->start();
  return backend;
}

}  // namespace unisono::internal
