#include "multihost/fault/liveness.hpp"

#include <sys/socket.h>

#include "core/errors.hpp"

namespace unisono::internal {

LivenessListener::LivenessListener(const Interface& interface)
    : address_{interface.number, 0}, listener_(listen_on(address_)) {}

LivenessListener::~LivenessListener() {
  // A few hosts at most monitor one rank. The limit is against strangers.
  constexpr int kMostProbes = 64;
  caught([&] {
    const char goodbye = 0;
    for (int told = 0; told < kMostProbes; ++told) {
      const Fd probe = accept_client(listener_);
      if (!probe) break;
      send(probe.get(), &goodbye, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
    }
  });
}

LivenessProbe::LivenessProbe(const std::string& address, Presence if_refused) {
  Connection connection = connect_to(Address::parse(address), Deadline(Millis(100)));
  socket_ = std::move(connection.socket);
  if (!socket_) news_ = connection.is_refused ? if_refused : Presence::absent;
}

Presence LivenessProbe::news() {
  if (news_ != Presence::joined) return news_;
  char farewell = 0;
  const ssize_t length = recv(socket_.get(), &farewell, 1, MSG_DONTWAIT);
  if (length == 1) news_ = Presence::left;
  if (length == 0 || (length < 0 && errno == ECONNRESET)) news_ = Presence::dead;
  return news_;
}

}  // namespace unisono::internal
