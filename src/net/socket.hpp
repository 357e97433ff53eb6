// Non-blocking sockets of any family. A forked child keeps none of them open.
#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <span>
#include <string>

#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "os/handles.hpp"

namespace unisono::internal {

// Whether an errno value means that this process has run out of descriptors or memory.
bool is_shortage(int number);

// The error for such a value, with the limit to raise.
Error shortage_error(int number = errno);

// Returns an empty Fd, with errno set, on failure.
Fd open_socket(int family, int type);

void set_option(const Fd& socket, int level, int name, int value);

// Whether any descriptor became ready within `longest`. A signal ends the wait early.
bool poll_for(std::span<pollfd> watched, Millis longest);

// Accepts the next client, or returns an empty Fd if none is waiting. Throws if the process is out
// of descriptors. On a Unix socket, clients that run as another user are dropped.
Fd accept_client(const Fd& listener);

// Whether the peer of a Unix socket runs as another user. Always false for TCP, which has no peer
// credentials.
bool is_other_user(const Fd& socket);

// The bytes of a connected socket, and how they came to an end.
class ByteStream {
 public:
  enum class End : uint8_t {
    none,
    orderly,  // the peer has closed its end, and all that it sent has been read
    broken,   // a reset, say, which a firewall can send as well as the peer
  };

  explicit ByteStream(Fd socket) : socket_(std::move(socket)) {}

  const Fd& socket() const { return socket_; }
  End end() const { return end_; }
  // After a failed write, what the peer has sent can still be read.
  bool can_write() const { return write_error_ == 0; }
  void set_broken() { end_ = End::broken, write_error_ = EPROTO; }

  // Each makes one system call, and returns the number of bytes. That is 0 if the call would block,
  // or if the stream has ended. They throw if the fault is this process's own.
  size_t read(std::span<iovec> parts);
  size_t write(std::span<iovec> parts);

 private:
  Fd socket_;
  End end_ = End::none;
  int write_error_ = 0;
};

}  // namespace unisono::internal
