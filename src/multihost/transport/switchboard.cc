// Dialling, claiming and accepting routes.
#include "multihost/transport/switchboard.hpp"

namespace unisono::internal {
namespace {

// A claim's argument is its Traffic, plus this for each lane.
constexpr uint32_t kLaneStep = 256;

// The argument of the reply to a claim.
enum Verdict : uint32_t {
  kAccepted,
  kCrossed,  // both ranks have dialled, and the listener's connection counts
};

}  // namespace

Switchboard::Switchboard(std::vector<Fd> sockets, const Contact& own, const Token& key, int rank)
    : key_(key), rank_(rank) {
  for (Fd& socket : sockets)
    door_.listen(std::move(socket), own.credentials(Contact::Service::transport, key));
}

void Switchboard::add_peer(int rank, std::string contact) {
  contacts_.resize(std::max<size_t>(contacts_.size(), rank + 1));
  contacts_[rank] = std::move(contact);
}

Dialer Switchboard::dialer_to(int peer) const {
  return Contact::from_wire(contacts_.at(peer))
      .dialer(Contact::Service::transport, key_, encryption_);
}

void Switchboard::open(Route route, Millis delay) {
  if (is_closed_ || open_.contains(route)) return;
  auto dial = dials_.find(route);
  if (dial == dials_.end())
    dial = dials_.emplace(route, Dial{Deadline(delay), dialer_to(route.peer)}).first;
  if (delay != Millis(0)) return;
  dial->second.delay = Deadline(delay);
  has_new_work_ = true;
}

bool Switchboard::has_claimed(Route route) const {
  const auto dial = dials_.find(route);
  return dial != dials_.end() && dial->second.claim;
}

void Switchboard::probe(int peer) {
  if (std::cmp_less(peer, contacts_.size())) probes_.emplace(peer, dialer_to(peer));
}

void Switchboard::stop_dialling(FunctionRef<bool(int peer)> is_gone) {
  std::erase_if(dials_, [&](auto& dial) { return !dial.second.claim && is_gone(dial.first.peer); });
  std::erase_if(probes_, [&](auto& probe) { return is_gone(probe.first); });
}

void Switchboard::close() {
  is_closed_ = true;
  door_.close();
  callers_.clear();
  std::erase_if(dials_, [](auto& dial) { return !dial.second.claim; });
}

// If `open` runs short, records that, and draws on all spares but `keep`.
void Switchboard::with_spares(size_t keep, FunctionRef<void()> open) {
  while (std::optional<Error> error = caught(open)) {
    if (door_.drop_a_stranger()) continue;
    if (!shortage_) shortage_ = std::move(error);
    if (!spares_->release(keep)) return;
  }
}

void Switchboard::advance(OnOpen on_open, OnSocket on_socket) {
  // Clients must not take the spares with which this rank will report a shortage.
  constexpr size_t kKeptSpares = 6;
  has_new_work_ = false;
  next_turn_.restart();
  with_spares(kKeptSpares, [&] {
    has_new_work_ = door_.admit(
        [&](Connection caller) { callers_.emplace_back(std::move(caller), 0); }, on_socket);
  });
  callers_.remove_if([&](FrameStream& caller) { return hear_claim(caller, on_open); });
  for (auto dial = dials_.begin(); dial != dials_.end();) {
    const bool is_over = advance(dial->first, dial->second, on_open, on_socket);
    dial = is_over ? dials_.erase(dial) : std::next(dial);
  }
  for (auto probe = probes_.begin(); probe != probes_.end();) {
    const bool was_refused = probe->second.has_been_refused();
    bool is_reached = false;
    caught([&] { is_reached = probe->second.advance(on_socket).has_value(); });
    outages_ended_ += is_reached || probe->second.has_been_refused() != was_refused ? 1 : 0;
    probe = is_reached ? probes_.erase(probe) : std::next(probe);
  }
}

// Returns whether the dial is over.
bool Switchboard::advance(Route route, Dial& dial, OnOpen on_open, OnSocket on_socket) {
  if (!dial.claim && dial.delay.expired()) {
    with_spares(0, [&] {
      std::optional<Connection> connection = dial.dialer.advance(on_socket);
      if (!connection) return;
      dial.dialer = dialer_to(route.peer);
      dial.claim.emplace(std::move(*connection), 0)
          .send({Frame::Kind::message, encode(rank_), "",
                 static_cast<uint32_t>(route.traffic) + (route.lane * kLaneStep)});
    });
  }
  if (!dial.claim) return false;
  const std::optional<Frame> reply = dial.claim->receive();
  if (dial.claim->has_ended()) dial.claim.reset();
  if (!reply) return false;
  if (reply->argument == kAccepted) {
    open_.insert(route);
    on_open(route, std::move(dial.claim->connection()));
  }
  return true;
}

// Returns whether the caller has been dealt with.
bool Switchboard::hear_claim(FrameStream& caller, OnOpen on_open) {
  const std::optional<Frame> claim = caller.receive();
  if (!claim) return caller.has_ended();
  if (claim->key.size() != sizeof(int) ||
      claim->argument % kLaneStep > static_cast<uint32_t>(Traffic::collectives))
    return true;
  const Route route{decode<int>(claim->key), static_cast<Traffic>(claim->argument % kLaneStep),
                    static_cast<uint8_t>(claim->argument / kLaneStep)};
  // If both ranks have made a claim, the lower one's counts.
  const bool is_crossed = open_.contains(route) || (has_claimed(route) && rank_ < route.peer);
  caller.send({.kind = Frame::Kind::reply, .argument = is_crossed ? kCrossed : kAccepted});
  if (is_crossed) return true;
  dials_.erase(route);
  open_.insert(route);
  on_open(route, std::move(caller.connection()));
  return true;
}

}  // namespace unisono::internal
