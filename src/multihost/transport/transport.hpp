// One rank's way to the ranks of other hosts. Nothing here waits.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/call.hpp"
#include "net/interface.hpp"

namespace unisono::internal {

// It connects to a rank at first use. For one thread at a time.
class Transport {
 public:
  class Listener {
   public:
    virtual void hear(int from, ConstBytes note) = 0;
    // The connection has broken, for good.
    virtual void lose(int rank) = 0;

   protected:
    ~Listener() = default;
  };

  // Loads UCX at first use. Throws `unsupported` if that is missing.
  static std::unique_ptr<Transport> open(const Interface& interface, int rank);
  // Loads it too, and gives its name and version.
  static std::string engine();

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual std::string address() const = 0;
  // Before it has sent anything.
  virtual void renumber(int rank) = 0;
  virtual void add_peer(int rank, std::string address) = 0;

  // Bulk data goes from a send to the oldest receive for that sender. The memory must outlive this,
  // since after a failure nothing can be called back. It travels fastest from what is exposed.
  virtual void register_memory(Bytes memory) = 0;
  virtual void send(int to, ConstBytes data) = 0;
  virtual void receive(int from, Bytes data) = 0;
  virtual bool is_idle() = 0;
  // The ranks with which bulk data is under way. A receive that has broken stays so.
  virtual std::vector<int> awaited() = 0;

  // The ranks that we have sent anything, or had a note from.
  virtual std::vector<int> known_peers() const = 0;
  // One of whose loss no listener has been told.
  virtual std::optional<int> any_lost() const = 0;

  // A note is copied, needs no receive, and keeps its order among the notes to that rank.
  virtual void tell(int to, ConstBytes head, ConstBytes body = {}) = 0;
  virtual bool has_sent_notes() = 0;

  // Returns whether anything happened. Without a listener, the news waits.
  virtual bool progress(Listener* listener) = 0;
  // A descriptor that becomes readable when there is more to do, or -1 if there is already.
  virtual int arm() = 0;
};

}  // namespace unisono::internal
