// Which ranks witness each other.
#include "multihost/fault/witnesses.hpp"

#include "net/wire.hpp"

namespace unisono::internal {
namespace {

// With those that choose it, a rank has about twice as many witnesses. So in a small group, all
// ranks of other hosts are.
constexpr int kChosenWitnesses = 3;

// The ranks in its own place on the next host, and on those one and two fifths further round. So
// some witness outlives any minority of consecutive hosts. With few hosts, also the ranks after
// those.
std::array<int, kChosenWitnesses> chosen_by(const HostMap& map, int host, int place) {
  const int distances = std::min(kChosenWitnesses, map.hosts() - 1);
  std::array<int, kChosenWitnesses> chosen{};
  for (int index = 0; index < kChosenWitnesses; ++index) {
    const int step = index % distances;
    const int distance = std::max(step + 1, step * map.hosts() / 5);
    const std::vector<int>& ranks = map.ranks_on((host + distance) % map.hosts());
    chosen.at(index) = ranks[(place + (index / distances)) % ranks.size()];
  }
  return chosen;
}

}  // namespace

Witnesses::Witnesses(const HostMap& map, int rank, Transport& transport) : transport_(transport) {
  std::set<int> chosen;
  std::set<int> choosers;
  for (int host = 0; host < map.hosts(); ++host) {
    for (int place = 0; place < std::ssize(map.ranks_on(host)); ++place) {
      const int chooser = map.ranks_on(host)[place];
      for (const int one : chosen_by(map, host, place)) {
        if (chooser == rank) chosen.insert(one);
        if (one == rank) choosers.insert(chooser);
      }
    }
  }
  for (const int witness : chosen) commitments_[witness] = std::nullopt;
  for (const int witness : choosers) {
    commitments_[witness] = std::nullopt;
    // The chooser dials, or of two that choose each other, the lower one.
    if (witness < rank || !chosen.contains(witness))
      transport.let_peer_dial({witness, Traffic::witness});
  }
  announce(Commitment::member);
}

void Witnesses::tell(ControlHeader head, ConstBytes body, FunctionRef<bool(int rank)> is_for) {
  for (const auto& [rank, commitment] : commitments_) {
    if (is_for(rank)) transport_.send_message({rank, Traffic::witness}, as_wire(head), body);
  }
}

void Witnesses::announce(Commitment commitment) {
  tell({.kind = ControlKind::commitment, .value = static_cast<uint64_t>(commitment)}, {},
       [](int /*rank*/) { return true; });
}

std::optional<Commitment> Witnesses::commitment_of(int rank) const {
  const auto found = commitments_.find(rank);
  return found != commitments_.end() ? found->second : std::nullopt;
}

std::vector<int> Witnesses::unheard() const {
  std::vector<int> ranks;
  for (const auto& [rank, commitment] : commitments_) {
    if (!commitment) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace unisono::internal
