// Opens a Connection to a listener that may have several addresses, and may be out of reach for a
// while.
//
// The addresses are tried in order, each soon after the one before, and the first to prove itself
// wins. No failure is final, and none says anything about the peer: a refusal may be a firewall's.
// The caller decides when to give up.
#pragma once

#include <deque>
#include <list>
#include <vector>

#include "net/connection.hpp"

namespace unisono::internal {

// Is shown each socket as it opens, for a caller that uses epoll.
using OnSocket = FunctionRef<void(const Fd&)>;
inline constexpr auto kIgnoreSocket = [](const Fd& /*socket*/) {};

// For one thread at a time.
class Dialer {
 public:
  // A host name in `addresses` stands for all its addresses.
  Dialer(std::vector<Address> addresses, const Credentials& credentials)
      : addresses_(std::move(addresses)), credentials_(credentials) {}

  // Takes the next steps, and blocks only to look up a name. Call it after each event on a socket,
  // and every few milliseconds. Throws if the process is out of descriptors, and may be called
  // again.
  std::optional<Connection> advance(OnSocket on_socket = kIgnoreSocket);
  void add_poll_requests(std::vector<pollfd>& watched) const;

  // Like advance(), but waits up to `longest` for an event. Throws `invalid_argument` once the
  // listener has denied our key, and no other address is likely to do better.
  std::optional<Connection> wait(Millis longest);

  // Whether every address has been tried, and has failed.
  bool has_failed() const { return tries_.empty() && untried_.empty() && rounds_ != 0; }
  // Whether some listener has accepted a connection that has yet to prove itself.
  bool has_reached_a_listener() const;
  bool has_been_refused() const { return has_been_refused_; }
  // Why there is no connection yet, for a message.
  std::string why() const { return tries_.empty() ? why_ : "it does not answer"; }

 private:
  struct Try {
    Address address;
    Connection connection;
    Deadline age{Millis(0)};
  };

  void start_round();
  void start_try(OnSocket on_socket);

  std::vector<Address> addresses_;
  Credentials credentials_;
  std::deque<Address> untried_;  // in this round
  std::list<Try> tries_;         // oldest first
  Deadline next_try_{Millis(0)};
  int rounds_ = 0;
  bool has_been_refused_ = false;
  std::string why_;
  std::optional<std::pair<std::string, Deadline>> denial_;
};

}  // namespace unisono::internal
