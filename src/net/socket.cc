#include "net/socket.hpp"

#include <sys/socket.h>

#include "core/errors.hpp"

namespace unisono::internal {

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

Fd accept_client(const Fd& listener) {
  Fd client(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!client && (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS)) {
    throw os_error("cannot accept a connection");
  }
  return client;
}

}  // namespace unisono::internal
