// Listening on, and connecting to, Unix sockets in the abstract namespace.
#include "net/unix_socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>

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

Fd open_unix_socket() {
  Fd fd = open_socket(AF_UNIX, SOCK_STREAM);
  if (!fd) throw os_error("cannot open a socket");
  return fd;
}

}  // namespace

Fd listen_at(const Token& name) {
  Fd listener = open_unix_socket();
  const Name where(name);
  if (bind(listener.get(), where.address(), where.length()) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0) {
    return listener;
  }
  if (errno == EADDRINUSE) return {};
  throw os_error("cannot listen on a socket");
}

LocalDial connect_to(const Token& name) {
  Fd socket = open_unix_socket();
  const Name where(name);
  if (connect(socket.get(), where.address(), where.length()) != 0) {
    // EAGAIN means that the listener's queue is full.
    const int error = errno;
    if (error == ECONNREFUSED || error == EAGAIN || error == EINTR)
      return {{}, error == ECONNREFUSED};
    throw os_error("cannot reach another rank's socket");
  }
  if (is_other_user(socket)) {
    throw Error(Code::system,
                "the group's socket belongs to another user. All ranks must run as one");
  }
  return {std::move(socket)};
}

}  // namespace unisono::internal
