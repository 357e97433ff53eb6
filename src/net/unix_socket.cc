#include "net/unix_socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "net/socket.hpp"

namespace unisono::internal {
namespace {

class Name {
 public:
  explicit Name(const Token& token) {
    address_.sun_family = AF_UNIX;
    const size_t bytes = ("unisono-" + to_hex(token)).copy(&address_.sun_path[1], 64);
    length_ = offsetof(sockaddr_un, sun_path) + 1 + bytes;
  }

  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t length() const { return length_; }

 private:
  sockaddr_un address_{};
  socklen_t length_;
};

struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

Fd open_socket() {
  Fd fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd) throw os_error("cannot open a socket");
  return fd;
}

bool is_own_user(const Fd& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

Fd listen_at(const Token& name) {
  Fd listener = open_socket();
  const Name where(name);
  if (bind(listener.get(), where.address(), where.length()) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0) {
    return listener;
  }
  if (errno == EADDRINUSE) {
    throw Error(Code::invalid_argument, "another rank 0 is already setting up this group", {0});
  }
  throw os_error("cannot listen on a socket");
}

Fd call_at(const Token& name) {
  Fd socket = open_socket();
  const Name where(name);
  if (connect(socket.get(), where.address(), where.length()) != 0) {
    if (errno == ECONNREFUSED || errno == EAGAIN || errno == EINTR) return {};
    throw os_error("cannot reach another rank's socket");
  }
  if (!is_own_user(socket)) {
    throw Error(Code::system,
                "the group's socket belongs to another user. All ranks must run as one");
  }
  return socket;
}

Fd accept_own_user(const Fd& listener) {
  for (size_t tries = 0; tries < kMostStrangers; ++tries) {
    Fd client = accept_client(listener);
    if (!client || is_own_user(client)) return client;
  }
  return {};
}

void require_delivered(const Fd& attached) {
  if (!attached)
    throw Error(Code::system, "the shared memory did not arrive. Is ulimit -n too low?");
}

bool send_bytes(const Fd& socket, ConstBytes message, const Fd& attached) {
  iovec data{const_cast<std::byte*>(message.data()), message.size()};
  Control control;
  msghdr header{};
  header.msg_iov = &data;
  header.msg_iovlen = 1;
  if (attached) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = control.bytes.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    const int fd = attached.get();
    std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  }
  if (sendmsg(socket.get(), &header, MSG_NOSIGNAL) >= 0) return true;
  if (errno == EPIPE || errno == ECONNRESET) return false;
  throw os_error("cannot send to another rank");
}

Reception receive_bytes(const Fd& socket, Bytes message, Fd* attached) {
  iovec data{message.data(), message.size()};
  Control control;
  msghdr header{};
  header.msg_iov = &data;
  header.msg_iovlen = 1;
  if (attached != nullptr) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));  // room for one, so no second is ever opened
  }
  const ssize_t got = recvmsg(socket.get(), &header, MSG_CMSG_CLOEXEC | MSG_TRUNC);
  if (got < 0)
    return errno == EAGAIN || errno == EINTR ? Reception::nothing_yet : Reception::broken;
  const cmsghdr* rights = attached != nullptr ? CMSG_FIRSTHDR(&header) : nullptr;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
    *attached = Fd(fd);
  }
  return static_cast<size_t>(got) == message.size() ? Reception::whole : Reception::broken;
}

}  // namespace unisono::internal
