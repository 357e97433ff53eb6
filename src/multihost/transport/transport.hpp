// The interface through which one rank reaches the ranks of other hosts. No method blocks.
#pragma once

#include <compare>
#include <memory>
#include <string>
#include <vector>

#include "core/call.hpp"
#include "multihost/transport/contact.hpp"

namespace unisono::internal {

enum class TransportKind : uint8_t { tcp, ucx };

// The kinds of traffic. None can hold up another. The first two always go over TCP.
enum class Traffic : uint8_t { control, witness, transfers, collectives };

// The traffic of one kind with one peer.
struct Route {
  auto operator<=>(const Route&) const = default;

  int peer;
  Traffic traffic;
  uint8_t lane = 0;  // for the TCP transport's own use
};

// A position in one direction of a route. It grows as bytes move.
using Mark = uint64_t;

// How far a route has got. An operation has reached a state once the field is at least its Mark.
struct RouteProgress {
  Mark sent = 0;       // the buffer may be reused
  Mark delivered = 0;  // the data will arrive even if this process now calls _exit
  Mark received = 0;
};

// How a route came to its end.
enum class Ending : uint8_t {
  left,    // the peer said goodbye
  closed,  // its kernel closed the connection, as at the end of a process
  broken,  // anything else, which may be the doing of the network, or of a proxy
};

// The bytes that have been sent, and that the peers' hosts have yet to acknowledge.
struct Backlog {
  uint64_t data = 0;     // of collectives and transfers
  uint64_t notices = 0;  // the rest
};

// Counters whose change shows that a wait is not in vain.
struct Motion {
  uint64_t of_collectives = 0;
  uint64_t outages_ended = 0;
};

inline constexpr size_t kMaxMessageBytes = 128 << 10;

// Connects to each peer at first use, and keeps trying until the Observer says that it has gone.
// For one thread at a time.
class Transport {
 public:
  class Observer {
   public:
    virtual void on_message(Route from, ConstBytes message) = 0;
    // Comes after the route's last message. A route is never opened again.
    virtual void on_end(Route route, Ending ending) = 0;
    virtual bool is_gone(int rank) const = 0;

   protected:
    ~Observer() = default;
  };

  // What UNISONO_TRANSPORT names, or else TCP.
  static TransportKind preferred();

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  // Such as "TCP on eth0".
  virtual std::string describe() const = 0;
  // Changes this transport's own rank. Allowed only before anything has been sent.
  virtual void set_rank(int rank) = 0;
  // `contact` is from Contact::to_wire().
  virtual void add_peer(int rank, const std::string& contact) = 0;
  // Bulk data is fastest within this range, which must outlive the transport.
  virtual void register_memory(Bytes /*memory*/) {}

  // A message is copied, and needs no posted receive. Messages of one route arrive in order.
  virtual Mark send_message(Route to, ConstBytes head, ConstBytes body = {}) = 0;

  // Bulk data: a send matches the oldest receive of its route. Neither may be empty, and a receive
  // may be longer than its send only up to kMaxMessageBytes.
  virtual Mark send(Route to, ConstBytes data) = 0;
  virtual Mark receive(Route from, Bytes data) = 0;
  // Gives back the buffers of all unfinished bulk operations. Their routes cannot be used again.
  virtual void withdraw(Traffic traffic) = 0;

  virtual RouteProgress progress_on(Route route) = 0;
  // Says that a message is awaited on this route, which makes the next progress() see it sooner.
  virtual void expect_message(Route /*from*/) {}
  // Says that the peer should open this route. If it does not do so soon, this rank will.
  virtual void expect_route(Route route) = 0;
  // The same, and even a send leaves the first try to the peer.
  virtual void let_peer_dial(Route route) = 0;
  // Whether data that a peer sent before it ended may still be on its way.
  virtual bool may_yet_receive(Route /*from*/) { return false; }

  // These two make a system call for each connection that they cover.
  virtual Backlog backlog(std::optional<Route> only = {}) = 0;
  virtual Motion motion() = 0;

  // Ends each route, behind all that has been sent on it.
  virtual void say_goodbye() = 0;

  // A lost rank that has not yet been reported to an Observer, if there is one.
  virtual std::optional<int> unreported_lost_peer() const = 0;

  // Returns whether anything happened. If `observer` is null, messages and lost peers are kept for
  // a later call. Throws once if this process has run out of descriptors or memory. The transport
  // then still sends what it can.
  virtual bool progress(Observer* observer) = 0;
  // Returns a file descriptor that becomes readable when progress() has work, or -1 if it has work
  // already.
  virtual int arm() = 0;
};

// Each is defined in its transport's own file. `sockets` listen at the port that `own` gives.
std::unique_ptr<Transport> open_tcp_transport(std::vector<Fd> sockets, const Contact& own,
                                              const Token& key, int rank);
// Takes the data of collectives and transfers, leaves the rest to `tcp`, and completes `own`. Both
// throw `unsupported` if UCX is missing.
std::unique_ptr<Transport> open_ucx_transport(std::unique_ptr<Transport> tcp,
                                              const Interface& interface, Contact& own, int rank);
std::string ucx_name();

// ",device:port" for each active RDMA port of this host.
std::string active_rdma_ports();

}  // namespace unisono::internal
