// Words the errors and warnings about ranks that are lost or late.
#include "p2p/roster.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace unisono::internal {

std::string Roster::current_call() const {
  return name_last_call(peer_state(rank_).last_call.value_or(0));
}

std::vector<int> Roster::ranks_that_are(Presence presence) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (presence_of(rank) == presence) ranks.push_back(rank);
  }
  return ranks;
}

Error Roster::loss(std::string_view call, std::span<const int> needed) const {
  std::vector<int> dead;
  std::vector<int> left;
  for (const int rank : needed) {
    const Presence presence = presence_of(rank);
    if (presence == Presence::dead) dead.push_back(rank);
    if (presence != Presence::dead && is_gone(rank)) left.push_back(rank);
  }
  const std::vector<int>& lost = dead.empty() ? left : dead;
  const char* fate =
      !dead.empty()
          ? (is_on_this_host(dead[0]) ? "died or exited" : "died, exited or cannot be reached")
      : left.size() == 1 ? "dropped its communicator"
                         : "dropped their communicators";
  const std::string last_calls = describe_last_calls(lost);
  return {Code::peer_lost,
          fmt::format("{}: {} {}{}{}", call, name_ranks(lost), fate, last_calls.empty() ? "" : "; ",
                      last_calls),
          lost};
}

Error Roster::loss_if_dead(std::string_view call, const Error& timeout) const {
  const auto is_dead = [&](int rank) { return presence_of(rank) == Presence::dead; };
  return std::ranges::any_of(timeout.ranks(), is_dead) ? loss(call, timeout.ranks()) : timeout;
}

Absence Roster::absence(std::string call, std::vector<int> ranks) const {
  std::string detail = describe_last_calls(ranks);
  const std::vector<int> dead = ranks_that_are(Presence::dead);
  if (!dead.empty())
    detail += fmt::format("{}{} died or exited", detail.empty() ? "" : "; ", name_ranks(dead));
  return {std::move(call), std::move(ranks), std::move(detail)};
}

std::string Roster::describe_last_calls(std::span<const int> ranks) const {
  constexpr size_t kMostShown = 8;
  std::string text;
  for (const int rank : ranks.first(std::min(ranks.size(), kMostShown))) {
    const PeerState theirs = peer_state(rank);
    if (!theirs.last_call) continue;
    const uint64_t last = *theirs.last_call;
    if (!text.empty()) text += ", ";
    text += last == 0 ? fmt::format("rank {} had made no collective call", rank)
                      : fmt::format("rank {}'s last collective was {}", rank, name_last_call(last));
    if (theirs.blocked) text += " and it was waiting for a message or signal";
  }
  return text;
}

}  // namespace unisono::internal
