// Accepts clients, and lets in those that prove that they know the key.
//
// Until then a client is a stranger, who can make us allocate almost nothing. Strangers give way
// when there are too many, or when descriptors run out. A real client that is dropped dials again.
#pragma once

#include <list>
#include <vector>

#include "net/dialer.hpp"

namespace unisono::internal {

// No method blocks. For one thread at a time.
class Door {
 public:
  static constexpr size_t kMostStrangers = 64;

  // A Door may have several listening sockets.
  void listen(Fd socket, const Credentials& credentials) {
    sockets_.emplace_back(std::move(socket), credentials);
  }
  void close() { sockets_.clear(), strangers_.clear(); }

  // Calls `on_client` with each that has proved itself. Returns whether more may be waiting, for
  // whom no event will come. Throws if the process is out of descriptors, and may be called again.
  bool admit(FunctionRef<void(Connection)> on_client, OnSocket on_socket = kIgnoreSocket);
  void add_poll_requests(std::vector<pollfd>& watched) const;

  // Frees a descriptor, unless the only strangers are likely to be real clients.
  bool drop_a_stranger();

 private:
  struct Stranger {
    Connection connection;
    Deadline grace{Millis(200)};
  };

  void hear_strangers(FunctionRef<void(Connection)> on_client);

  std::vector<std::pair<Fd, Credentials>> sockets_;
  std::list<Stranger> strangers_;  // oldest first
  bool has_warned_ = false;
};

}  // namespace unisono::internal
