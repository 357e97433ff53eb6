// Collectives that the library makes for itself, as the steps of one call of the user's.
#pragma once

#include <type_traits>
#include <vector>

#include "local/algorithms.hpp"

namespace unisono::internal {

// Runs `prepare` on this rank and gathers what it returns from all. If it throws on any rank, every
// rank throws that cause, and the group stays usable.
template <class Prepare>
auto gather_step(Team& team, Collective collective, const Prepare& prepare) {
  using Entry = decltype(prepare());
  static_assert(std::is_trivially_copyable_v<Entry>);
  std::vector<Entry> entries;
  Call call(collective);
  call.timeout = team.member().options().timeout;
  const std::optional<Error> cause = caught([&] {
    entries.resize(team.size());
    Entry& mine = entries[team.rank()] = prepare();
    call.in.whole = {&mine, sizeof(Entry), DType::u8};
    call.out.whole = {entries.data(), entries.size() * sizeof(Entry), DType::u8};
    call.count = call.in.block_bytes = call.out.block_bytes = call.out.stride = sizeof(Entry);
  });
  if (cause) call.refusal = &*cause;
  run_call(team, call);
  return entries;
}

// The same, with nothing to gather.
template <class Body>
void joint_step(Team& team, Collective collective, const Body& body) {
  gather_step(team, collective, [&] {
    body();
    return char{};
  });
}

}  // namespace unisono::internal
