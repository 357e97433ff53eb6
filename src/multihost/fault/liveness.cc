// The two ends of a liveness connection.
#include "multihost/fault/liveness.hpp"

#include <sys/socket.h>

#include "core/errors.hpp"

namespace unisono::internal {

LivenessListener::LivenessListener(const Interface& interface)
    : address_{interface.ip, 0}, listener_(listen_on(address_)) {}

LivenessListener::~LivenessListener() {
  // Only a few hosts monitor any one rank. The limit keeps a flood of unrelated connections from
  // holding up the destructor.
  constexpr int kMostProbes = 64;
  caught([&] {
    const char leaving = 0;
    for (int sent = 0; sent < kMostProbes; ++sent) {
      const Fd probe = accept_client(listener_);
      if (!probe) break;
      send(probe.get(), &leaving, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
    }
  });
}

LivenessProbe::LivenessProbe(const std::string& address, Presence if_refused) {
  Connection connection = connect_to(Address::parse(address), Deadline(Millis(100)));
  socket_ = std::move(connection.socket);
  if (!socket_) presence_ = connection.is_refused ? if_refused : Presence::absent;
}

Presence LivenessProbe::poll() {
  if (presence_ != Presence::joined) return presence_;
  char leaving = 0;
  const ssize_t length = recv(socket_.get(), &leaving, 1, MSG_DONTWAIT);
  if (length == 1) presence_ = Presence::left;
  if (length == 0 || (length < 0 && errno == ECONNRESET)) presence_ = Presence::dead;
  return presence_;
}

}  // namespace unisono::internal
