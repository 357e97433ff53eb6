// Opening, accepting, polling, reading and writing non-blocking sockets.
#include "net/socket.hpp"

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

Fd open_socket(int family, int type) {
  return Fd::close_on_fork([&] { return socket(family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
}

void set_option(const Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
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

size_t ByteStream::read(std::span<iovec> parts) {
  if (end_ != End::none) return 0;
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  const ssize_t length = parts.size() > 1
                             ? recvmsg(socket_.get(), &message, 0)
                             : recv(socket_.get(), parts[0].iov_base, parts[0].iov_len, 0);
  if (length > 0) return length;
  if (length < 0 && errno == EAGAIN) return 0;
  if (length < 0 && (errno == EFAULT || is_shortage(errno))) throw os_error("cannot receive");
  // Linux reports an error only once. If a write has taken it, a read sees a plain end. EPIPE is
  // the error of a reset that came after the peer's FIN.
  const bool is_orderly = length == 0 && (write_error_ == 0 || write_error_ == EPIPE);
  end_ = is_orderly ? End::orderly : End::broken;
  return 0;
}

size_t ByteStream::write(std::span<iovec> parts) {
  if (!can_write()) return 0;
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  const ssize_t length = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
  if (length >= 0) return length;
  if (errno == EFAULT || is_shortage(errno)) throw os_error("cannot send");
  if (errno != EAGAIN) write_error_ = errno;
  return 0;
}

}  // namespace unisono::internal
