// The interface through which one rank reaches the ranks of other hosts. No transfer blocks.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/call.hpp"
#include "net/interface.hpp"

namespace unisono::internal {

// Connects to each peer at first use. For one thread at a time.
class Transport {
 public:
  class Listener {
   public:
    virtual void on_control_message(int from, ConstBytes message) = 0;
    // The connection to `rank` has broken, and will not be restored.
    virtual void on_peer_lost(int rank) = 0;

   protected:
    ~Listener() = default;
  };

  // Loads UCX at first use. Throws `unsupported` if UCX is missing.
  static std::unique_ptr<Transport> open(const Interface& interface, int rank);
  // Loads UCX like open(), and returns its name and version.
  static std::string library_version();

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual std::string address() const = 0;
  // Changes this transport's own rank. Allowed only before anything has been sent.
  virtual void set_rank(int rank) = 0;
  virtual void add_peer(int rank, std::string address) = 0;

  // Bulk data: a send matches the oldest receive posted for that sender. The buffers must outlive
  // the transport, since a transfer cannot be withdrawn after a failure. Transfers are fastest
  // within the range given to register_memory().
  virtual void register_memory(Bytes memory) = 0;
  virtual void send(int to, ConstBytes data) = 0;
  virtual void receive(int from, Bytes data) = 0;
  virtual bool is_idle() = 0;
  // The ranks with which a bulk transfer is unfinished, in ascending order. A receive that has
  // failed stays unfinished for good.
  virtual std::vector<int> awaited() = 0;

  // The ranks, not lost, to which this rank has sent anything or from which it has had a control
  // message.
  virtual std::vector<int> known_peers() const = 0;
  // A lost rank that has not yet been reported to a Listener, if there is one.
  virtual std::optional<int> unreported_lost_peer() const = 0;

  // A control message is copied, and needs no posted receive. Control messages to one rank arrive
  // in the order sent.
  virtual void send_control(int to, ConstBytes head, ConstBytes body = {}) = 0;
  virtual bool control_sends_done() = 0;

  // Returns whether anything happened. If `listener` is null, control messages and lost peers are
  // kept for a later call. Throws once if this process has run out of descriptors or memory. The
  // transport is then never idle again and reports no more losses, but still sends what it can.
  virtual bool progress(Listener* listener) = 0;
  // Returns a file descriptor that becomes readable when progress() has work, or -1 if it has work
  // already.
  virtual int arm() = 0;
};

}  // namespace unisono::internal
