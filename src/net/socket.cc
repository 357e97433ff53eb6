// Opening, accepting and polling non-blocking sockets.
#include "net/socket.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/errors.hpp"

namespace unisono::internal {

bool is_shortage(int number) {
  return number == EMFILE || number == ENFILE || number == ENOMEM || number == ENOBUFS;
}

Error shortage_error(int number) {
  if (number == ENOMEM || number == ENOBUFS)
    return {Code::out_of_memory, "out of memory or locked memory. Check ulimit -v and ulimit -l"};
  return os_error("cannot open a descriptor", number);
}

bool poll_for(std::span<pollfd> watched, Millis longest) {
  const int ready = poll(watched.data(), watched.size(), static_cast<int>(longest.count()));
  if (ready < 0 && errno != EINTR) throw os_error("cannot wait on a socket");
  return ready > 0;
}

bool await_socket(const Fd& fd, short events, const Deadline& deadline) {
  pollfd watched{.fd = fd.get(), .events = events, .revents = 0};
  while (!poll_for({&watched, 1}, deadline.left(std::chrono::minutes(1)))) {
    if (deadline.expired()) return false;
  }
  return true;
}

Fd open_socket(int family, int type) {
  return Fd::close_on_fork([&] { return socket(family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
}

Fd accept_client(const Fd& listener) {
  // Bounded, so that a flood of connections from another user cannot keep the caller in this loop.
  constexpr int kMostTries = 64;
  for (int tries = 0; tries < kMostTries; ++tries) {
    Fd client = Fd::close_on_fork(
        [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); });
    if (!client && is_shortage(errno)) throw os_error("cannot accept a connection");
    if (!client || !is_other_user(client)) return client;
  }
  return {};
}

bool is_other_user(const Fd& socket) {
  int family = AF_UNIX;
  socklen_t length = sizeof(family);
  getsockopt(socket.get(), SOL_SOCKET, SO_DOMAIN, &family, &length);
  if (family != AF_UNIX) return false;
  ucred peer{};
  length = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 ||
         peer.uid != geteuid();
}

void disable_nagle(const Fd& socket) {
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

}  // namespace unisono::internal
