#include "network/depot.hpp"

#include "base/courier.hpp"
#include "base/shared_by_id.hpp"
#include "local/algorithms.hpp"

namespace unisono::internal {

// A chunk is long enough to pay for its round trips, and has room for an element for each rank.
Depot::Depot(Team& team, const HostMap& map)
    : seats_(team.size()),
      chunk_bytes_(std::max<size_t>(512 << 10, std::bit_ceil(map.ranks() * size_of(DType::c128)))) {
  const size_t bytes = (chunks_ * chunk_bytes_) + (3 * kCargoBytes) + sizeof(Verdict) +
                       (map.ranks() * sizeof(Dossier));
  const Steps steps = steps_of(team, Collective::set_up);
  const auto map_as = [&](const Token& id, const Fd& memory) {
    mapping_ = shared_by_id<Mapping>(id, [&] { return std::make_shared<Mapping>(memory, bytes); });
  };

  std::optional<Inbox> inbox;
  const std::vector<Invitation> inboxes = steps.gather(
      [&] { return team.rank() != 0 ? inbox.emplace().invitation() : Invitation::create(); });
  const Token id = inboxes[0].name;
  steps.together([&] {
    if (team.rank() != 0) return;
    const Fd memory = create_memfd(bytes);
    map_as(id, memory);
    for (int seat = 1; seat < team.size(); ++seat) deliver(inboxes[seat], memory);
  });
  steps.together([&] {
    if (!inbox) return;
    const Fd memory = inbox->collect();
    require_delivered(memory);
    map_as(id, memory);
  });
}

}  // namespace unisono::internal
