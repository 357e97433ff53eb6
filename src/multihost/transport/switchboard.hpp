// Opens the one Connection of each route, whichever end asks for it.
//
// Once a connection has proved itself, its dialer claims a route, and the listener accepts or
// declines. A dialer never drops a connection that it has made a claim on. So the end of an
// accepted one always means that the peer has gone, or that the link has broken.
#pragma once

#include <list>
#include <map>
#include <set>

#include "multihost/transport/spares.hpp"
#include "multihost/transport/transport.hpp"
#include "net/door.hpp"
#include "net/frame.hpp"

namespace unisono::internal {

// No method blocks. For one thread at a time.
class Switchboard {
 public:
  using OnOpen = FunctionRef<void(Route, Connection)>;

  Switchboard(std::vector<Fd> sockets, const Contact& own, const Token& key, int rank);

  void set_rank(int rank) { rank_ = rank; }
  void add_peer(int rank, std::string contact);

  // Dials after `delay`, unless the route has opened by then.
  void open(Route route, Millis delay);
  // Whether the peer may think that the route is open, though this rank has yet to hear so.
  bool has_claimed(Route route) const;
  // Dials `peer` only to learn when it can be reached again, which then counts in outages_ended().
  // So does the first refusal: a peer that has finished may still have data on its way.
  void probe(int peer);
  uint64_t outages_ended() const { return outages_ended_; }
  void stop_dialling(FunctionRef<bool(int peer)> is_gone);
  // Opens nothing more.
  void close();

  // Call advance() after each event on a socket that it has shown to `on_socket`, and whenever
  // is_due().
  void advance(OnOpen on_open, OnSocket on_socket);
  bool is_due() const {
    return has_new_work_ || ((!dials_.empty() || !probes_.empty()) && next_turn_.expired());
  }

  // The first time that this process ran out of descriptors or memory, if it has.
  const std::optional<Error>& shortage() const { return shortage_; }

 private:
  struct Dial {
    Deadline delay;
    Dialer dialer;
    std::optional<FrameStream> claim = {};
  };

  Dialer dialer_to(int peer) const;
  void with_spares(size_t keep, FunctionRef<void()> open);
  bool advance(Route route, Dial& dial, OnOpen on_open, OnSocket on_socket);
  bool hear_claim(FrameStream& caller, OnOpen on_open);

  Token key_;
  int rank_;
  Encryption encryption_ = encryption_setting();
  std::shared_ptr<Spares> spares_ = Spares::refilled();
  Door door_;
  std::vector<std::string> contacts_;
  std::set<Route> open_;
  std::map<Route, Dial> dials_;
  std::map<int, Dialer> probes_;
  std::list<FrameStream> callers_;  // that have proved themselves, and have yet to claim
  Deadline next_turn_{Millis(2)};
  bool has_new_work_ = false;
  bool is_closed_ = false;
  uint64_t outages_ended_ = 0;
  std::optional<Error> shortage_;
};

}  // namespace unisono::internal
