#include "local/member.hpp"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "base/cpu.hpp"
#include "base/patience.hpp"
#include "base/process.hpp"

namespace unisono::internal {

Member::Member(std::shared_ptr<Segment> segment, int rank, Options options)
    : segment_(std::move(segment)),
      header_(segment_->header()),
      seat_(segment_->seat(rank)),
      rank_(rank),
      options_(std::move(options)) {
  for (const int cpu : allowed_cpus()) header_.cpus.at(cpu / 64) |= uint64_t{1} << (cpu % 64);
  seat().process = process_identity();
  if (segment_->memory()) lifeline_.emplace(seat().lifeline);
  seat().presence = Presence::joined;
}

Member::~Member() {
  seat().presence = Presence::left;
  ring_all();
}

bool Member::shares_process_with(int rank) const {
  const Seat& theirs = segment_->seat(rank);
  return theirs.presence != Presence::absent && theirs.process == seat().process;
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

Error Member::failure() const {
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
  if (!failed() && is_interrupted(options_)) fail(interruption(rank_));
}

void Member::sweep() {
  for (int rank = 0; rank < size(); ++rank) check_on(rank);
}

void Member::check_on(int rank) {
  Seat& theirs = segment_->seat(rank);
  if (theirs.presence != Presence::joined || shares_process_with(rank)) return;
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

bool Member::is_gone(int rank) const { return segment_->seat(rank).presence > Presence::joined; }

std::vector<int> Member::ranks_that_are(Presence presence) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (segment_->seat(rank).presence == presence) ranks.push_back(rank);
  }
  return ranks;
}

Error Member::loss(std::string_view call, std::span<const int> needed) const {
  std::vector<int> dead;
  std::vector<int> left;
  for (const int rank : needed) {
    const Presence presence = segment_->seat(rank).presence;
    if (presence == Presence::dead) dead.push_back(rank);
    if (presence == Presence::left) left.push_back(rank);
  }
  const std::vector<int>& lost = dead.empty() ? left : dead;
  const char* fate = !dead.empty()      ? "died or exited"
                     : left.size() == 1 ? "dropped its communicator"
                                        : "dropped their communicators";
  return {Code::peer_lost,
          fmt::format("{}: {} {}; {}", call, name_ranks(lost), fate, whereabouts(lost)), lost};
}

Error Member::loss_if_dead(std::string_view call, const Error& timeout) const {
  const auto is_dead = [&](int rank) { return segment_->seat(rank).presence == Presence::dead; };
  return std::ranges::any_of(timeout.ranks(), is_dead) ? loss(call, timeout.ranks()) : timeout;
}

Absence Member::absence(std::string call, std::vector<int> ranks) const {
  std::string detail = whereabouts(ranks);
  const std::vector<int> dead = ranks_that_are(Presence::dead);
  if (!dead.empty()) detail += fmt::format("; {} died or exited", name_ranks(dead));
  return {std::move(call), std::move(ranks), std::move(detail)};
}

std::string Member::whereabouts(std::span<const int> ranks) const {
  constexpr size_t kMostShown = 8;
  std::string text;
  for (const int rank : ranks.first(std::min(ranks.size(), kMostShown))) {
    const Seat& theirs = segment_->seat(rank);
    const uint64_t last = theirs.last_call;
    if (!text.empty()) text += ", ";
    text += last == 0 ? fmt::format("rank {} had made no collective call", rank)
                      : fmt::format("rank {}'s last collective was {}", rank,
                                    name_call(static_cast<Collective>(last & 0xff), last >> 8));
    if (theirs.is_blocked()) text += " and it was waiting for a message or signal";
  }
  return text;
}

void Member::ring_all() const {
  header_.bell.ring();
  for (int rank = 0; rank < size(); ++rank) segment_->seat(rank).mail_bell.ring();
}

}  // namespace unisono::internal
