// The interface through which one rank reaches the ranks of other hosts. No method blocks.
#pragma once

#include <compare>
#include <memory>
#include <string>
#include <vector>

#include "core/call.hpp"
#include "net/interface.hpp"

namespace unisono::internal {

enum class TransportKind : uint8_t { tcp, ucx };

// The kinds of traffic. None can hold up another.
enum class Traffic : uint8_t { control, transfers, collectives };

// The traffic of one kind with one peer.
struct Route {
  auto operator<=>(const Route&) const = default;

  int peer;
  Traffic traffic;
};

// A position in one direction of a route. It grows as bytes move.
using Mark = uint64_t;

// How far a route has got. An operation has reached a state once the field is at least its Mark.
struct RouteProgress {
  Mark sent = 0;       // the buffer may be reused
  Mark delivered = 0;  // the data will arrive even if this process now calls _exit
  Mark received = 0;
};

inline constexpr size_t kMaxMessageBytes = 128 << 10;

// Connects to each peer at first use. For one thread at a time.
class Transport {
 public:
  class Listener {
   public:
    virtual void on_message(Route from, ConstBytes message) = 0;
    // The connection to `rank` has broken, and will not be restored.
    virtual void on_peer_lost(int rank) = 0;

   protected:
    ~Listener() = default;
  };

  // What UNISONO_TRANSPORT names, or else UCX if it has something to offer on this host.
  static TransportKind preferred();
  // Throws `unsupported` if UCX is asked for and missing.
  static std::unique_ptr<Transport> open(TransportKind kind, const Interface& interface, int rank);
  // The name and version, for people. Throws as open() does.
  static std::string name_of(TransportKind kind);

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual std::string address() const = 0;
  // Changes this transport's own rank. Allowed only before anything has been sent.
  virtual void set_rank(int rank) = 0;
  virtual void add_peer(int rank, std::string address) = 0;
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
  // Whether data that a peer sent before it ended may still be on its way.
  virtual bool may_yet_receive(Route /*from*/) { return false; }
  // Whether every message has been sent, or else its peer lost.
  virtual bool has_sent_all(Traffic traffic) = 0;
  // Whether the peers' hosts already hold all that counts as delivered.
  virtual bool has_all_arrived(Traffic /*traffic*/) { return true; }

  // The ranks, not lost, with which this rank has exchanged anything.
  virtual std::vector<int> known_peers() const = 0;
  // A lost rank that has not yet been reported to a Listener, if there is one.
  virtual std::optional<int> unreported_lost_peer() const = 0;

  // Returns whether anything happened. If `listener` is null, messages and lost peers are kept for
  // a later call. Throws once if this process has run out of descriptors or memory. The transport
  // then reports no more losses, but still sends what it can.
  virtual bool progress(Listener* listener) = 0;
  // Returns a file descriptor that becomes readable when progress() has work, or -1 if it has work
  // already.
  virtual int arm() = 0;
};

// Each is defined in its transport's own file.
std::unique_ptr<Transport> open_tcp_transport(const Interface& interface, int rank);
std::unique_ptr<Transport> open_ucx_transport(const Interface& interface, int rank);
std::string ucx_name();

// ",device:port" for each active RDMA port of this host.
std::string active_rdma_ports();

}  // namespace unisono::internal
