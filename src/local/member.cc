#include "local/member.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include "base/cpu.hpp"
#include "base/patience.hpp"
#include "base/process.hpp"

namespace unisono::internal {

Member::Member(std::shared_ptr<Segment> segment, int rank, Options options)
    : segment_(std::move(segment)),
      header_(segment_->header()),
      seat_(segment_->seat(rank)),
      rank_(rank),
      ranks_(size()),
      options_(std::move(options)) {
  for (const int cpu : allowed_cpus()) header_.cpus.at(cpu / 64) |= uint64_t{1} << (cpu % 64);
  seat().process = process_identity();
  seat().pid = getpid();
  seat().number = rank;
  if (segment_->sharing() == Sharing::processes) lifeline_.emplace(seat().lifeline);
  seat().presence = Presence::joined;
}

Member::~Member() {
  seat().presence = Presence::left;
  ring_all();
  // A successor keeps the file open, so the last one out frees our part of it.
  if (header_.successor_at == 0) return;
  sweep();
  for (int other = 0; other < size(); ++other) {
    if (segment_->seat(other).presence <= Presence::joined) return;
  }
  segment_->discard_bulk();
}

void Member::become_part_of(int ranks, std::vector<int> numbers) {
  ranks_ = ranks;
  numbers_ = std::move(numbers);
  header_.ranks = ranks;
  for (int seat = 0; seat < size(); ++seat) segment_->seat(seat).number = number_of(seat);
}

std::optional<int> Member::seat_of(int rank) const {
  if (numbers_.empty()) return rank;
  const auto found = std::ranges::lower_bound(numbers_, rank);
  if (found == numbers_.end() || *found != rank) return std::nullopt;
  return static_cast<int>(found - numbers_.begin());
}

Sighting Member::sighting(int rank) const {
  const std::optional<int> seat = seat_of(rank);
  if (!seat) return outside_ != nullptr ? outside_->sighting(rank) : Sighting();
  const Seat& theirs = segment_->seat(*seat);
  return {theirs.presence, theirs.is_blocked(), theirs.last_call};
}

void Member::wait_with_network(Doorbell& bell, FunctionRef<bool()> ready,
                               FunctionRef<void()> patrol) const {
  // Each patrol costs more here, and news from other hosts is slower anyway.
  constexpr Millis kLongestNap{20};
  if (ready()) return;
  std::unique_ptr<Outside, decltype([](Outside* outside) { outside->add_sleepers(-1); })> asleep;
  const auto look = [&] {
    outside_->progress();
    return ready();
  };
  await_slowly(
      bell, spin_, look,
      [&] {
        if (!asleep) {
          outside_->add_sleepers(1);
          asleep.reset(outside_);
        }
        note_delay();
        patrol();
      },
      kLongestNap);
}

void Member::note_delay() const {
  const uint64_t call = seat_.last_call;
  if (seat_.delayed_call == call) return;
  seat_.delayed_since = ticks();
  seat_.delayed_call = call;
}

void Member::note_block(std::atomic<uint32_t>& cause, int source) const {
  if (!seat_.is_blocked()) seat_.blocked_since = ticks();
  seat_.blocked_by = source;
  cause = 1;
}

std::string Member::current_call() const { return name_last_call(seat_.last_call); }

bool Member::shares_process_with(int seat) const {
  const Seat& theirs = segment_->seat(seat);
  return theirs.presence != Presence::absent && theirs.process == seat_.process;
}

void Member::seal() {
  header_.sealed = 1;
  header_.bell.ring();
}

void Member::meet_the_others() noexcept {
  for (int rank = 0; rank < size(); ++rank) in_one_process_ &= shares_process_with(rank);
  int cpus = 0;
  for (const auto& word : header_.cpus) cpus += std::popcount(word.load());
  spin_ = size() <= cpus ? Spin::yes : Spin::no;
}

Error Member::first_failure_here() const {
  return segment_->seat(static_cast<int>(header_.first_to_fail.load()) - 1).failure.unpack();
}

// Each rank writes the text in its own seat first, so one that dies here leaves nothing half done.
void Member::fail(const Error& error) {
  const std::scoped_lock lock(failure_mutex_);
  if (failed()) return;
  seat().failure = PackedError(error);
  uint32_t nobody = 0;
  header_.first_to_fail.compare_exchange_strong(nobody, rank_ + 1);
  ring_all();
}

void Member::poll_interrupt() {
  if (!failed() && is_interrupted(options_)) fail(interruption(number()));
}

void Member::sweep() {
  for (int seat = 0; seat < size(); ++seat) check_on_seat(seat);
}

void Member::check_on(int rank) {
  if (const std::optional<int> seat = seat_of(rank)) return check_on_seat(*seat);
  outside_->ask_after(rank);
}

void Member::check_on_seat(int seat) {
  Seat& theirs = segment_->seat(seat);
  if (theirs.presence != Presence::joined || shares_process_with(seat)) return;
  Lifeline::check(theirs.lifeline, [&] {
    Presence joined = Presence::joined;
    theirs.presence.compare_exchange_strong(joined, Presence::dead);
  });
}

void Member::sweep_in_turn() {
  uint64_t seen = sweeps_seen_;
  if (header_.sweeps.compare_exchange_strong(seen, seen + 1)) {
    sweep();
    ++seen;
  }
  sweeps_seen_ = seen;
}

bool Member::is_gone(int rank) const { return presence_of(rank) > Presence::joined; }

// Not through sighting(), which reads a line that its owner writes in each call.
Presence Member::presence_of(int rank) const {
  const std::optional<int> seat = seat_of(rank);
  return seat ? segment_->seat(*seat).presence.load() : sighting(rank).presence;
}

std::vector<int> Member::ranks_that_are(Presence presence) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (presence_of(rank) == presence) ranks.push_back(rank);
  }
  return ranks;
}

Error Member::loss(std::string_view call, std::span<const int> needed) const {
  std::vector<int> dead;
  std::vector<int> left;
  for (const int rank : needed) {
    const Presence presence = presence_of(rank);
    if (presence == Presence::dead) dead.push_back(rank);
    if (presence == Presence::left) left.push_back(rank);
  }
  const std::vector<int>& lost = dead.empty() ? left : dead;
  const char* fate =
      !dead.empty() ? (seat_of(dead[0]) ? "died or exited" : "died, exited or cannot be reached")
      : left.size() == 1 ? "dropped its communicator"
                         : "dropped their communicators";
  const std::string where = whereabouts(lost);
  return {
      Code::peer_lost,
      fmt::format("{}: {} {}{}{}", call, name_ranks(lost), fate, where.empty() ? "" : "; ", where),
      lost};
}

Error Member::loss_if_dead(std::string_view call, const Error& timeout) const {
  const auto is_dead = [&](int rank) { return presence_of(rank) == Presence::dead; };
  return std::ranges::any_of(timeout.ranks(), is_dead) ? loss(call, timeout.ranks()) : timeout;
}

Absence Member::absence(std::string call, std::vector<int> ranks) const {
  std::string detail = whereabouts(ranks);
  const std::vector<int> dead = ranks_that_are(Presence::dead);
  if (!dead.empty())
    detail += fmt::format("{}{} died or exited", detail.empty() ? "" : "; ", name_ranks(dead));
  return {std::move(call), std::move(ranks), std::move(detail)};
}

std::string Member::whereabouts(std::span<const int> ranks) const {
  constexpr size_t kMostShown = 8;
  std::string text;
  for (const int rank : ranks.first(std::min(ranks.size(), kMostShown))) {
    const Sighting theirs = sighting(rank);
    if (!theirs.last_call) continue;
    const uint64_t last = *theirs.last_call;
    if (!text.empty()) text += ", ";
    text += last == 0 ? fmt::format("rank {} had made no collective call", rank)
                      : fmt::format("rank {}'s last collective was {}", rank, name_last_call(last));
    if (theirs.blocked) text += " and it was waiting for a message or signal";
  }
  return text;
}

void Member::ring_all() const {
  header_.bell.ring();
  for (int rank = 0; rank < size(); ++rank) segment_->seat(rank).mail_bell.ring();
}

}  // namespace unisono::internal
