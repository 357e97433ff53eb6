// Matches sends with receives, over any transport. The Matcher never blocks: the Mailbox does the
// waiting.
//
// A small message is eager: the data travels with its envelope, and the send is then done. A large
// message uses a rendezvous: the sender first sends only an envelope, the offer. Once a receive
// matches the offer, the receiver grants the sender one of its FIFOs, and the data flows through
// that FIFO. No unmatched message holds a FIFO, so no order of posting can deadlock.
#pragma once

#include <bitset>
#include <list>
#include <memory_resource>
#include <optional>
#include <vector>

#include <unisono/transfer.hpp>

#include "core/health.hpp"
#include "p2p/channel.hpp"

namespace unisono::internal {

// The tag of the transfers that make up a collective across hosts. Users' tags are never negative.
inline constexpr int kCollectiveTag = -1;

struct Batch;

struct Operation {
  enum class State : uint8_t {
    unsent,    // a send, before its envelope is in the ring
    offered,   // a send that waits for a grant or a refusal
    writing,   // a send that is writing to a granted FIFO
    sent,      // a send whose data is on its way to another host
    posted,    // a receive with no message yet
    granting,  // a receive that waits for a free FIFO, and for ring space to send the grant
    refusing,  // a receive that waits for ring space to refuse a mismatched offer
    reading,   // a receive that is reading from its FIFO
    done,
  };

  Operation(const Transfer& what, Batch& owner)
      : transfer(what),
        batch(&owner),
        peer(what.peer()),
        state(what.is_send() ? State::unsent : State::posted) {}

  Transfer transfer;
  Batch* batch;
  int peer;  // any_source until a message is matched
  State state;
  bool fresh = true;
  bool moved = false;  // has made progress since the Mailbox last cleared this flag
  uint8_t fifo = 0;
  uint64_t id = 0;
  uint64_t slots = 0;  // written or read so far
  uint64_t mark = 0;   // Channel::mark() after the last data, in state `sent`
  std::optional<Error> error;
};

// For one thread at a time.
class Matcher {
 public:
  // The other ranks, on whatever transport reaches each.
  class Peers {
   public:
    // Called once for each rank, at first use.
    virtual Channel& open_channel(int rank) = 0;
    virtual Presence presence_of(int rank) const = 0;
    // Whether any channel has a MismatchReport for this rank.
    virtual bool has_mismatch_report() const = 0;

   protected:
    ~Peers() = default;
  };

  // `fifos` are this rank's own FIFOs, to which its peers write large messages.
  Matcher(int rank, int size, Peers& peers, std::span<Fifo, kFifos> fifos,
          std::pmr::memory_resource& memory)
      : rank_(rank),
        size_(size),
        group_(peers),
        fifos_(fifos),
        peers_(size),
        operations_(&memory),
        unexpected_(&memory) {}

  // The pending operations, in the order posted. The caller appends new ones, and removes those
  // that are done.
  std::pmr::list<Operation>& operations() { return operations_; }

  // Makes all the progress that is possible without blocking. Returns false if there was none.
  bool advance();

  // The `mismatch` of an eager send that has already completed, if there is one.
  std::optional<Error> take_mismatch();

 private:
  // An unexpected message, in MPI's sense: one that arrived before a matching receive was posted.
  struct Unexpected {
    int source;
    Envelope envelope;
    std::pmr::vector<std::byte> data;
  };

  struct Peer {
    Channel* channel = nullptr;  // opened at first use
    uint64_t drained_in = 0;     // the last pass of advance() that drained this peer's messages
    uint64_t blocked_in = 0;     // the last pass that found the ring to this peer full
  };

  Channel& channel_to(int rank);
  std::pmr::list<Operation>::iterator first_fresh();
  void match_unexpected(Operation& receive);
  void drain(int source);
  void take_message(int source, Cell& cell);
  void take_answer(const Envelope& answer, int source);
  void match(Operation& receive, int source, const Envelope& envelope, const std::byte* data);

  bool step(Operation& operation);
  bool send_envelope(Operation& send);
  bool answer(Operation& receive);
  bool write(Operation& send);
  void finish_sending(Operation& send);
  bool is_delivered(const Operation& send);
  bool read(Operation& receive);

  int rank_;
  int size_;
  Peers& group_;
  std::span<Fifo, kFifos> fifos_;
  std::vector<Peer> peers_;
  std::pmr::list<Operation> operations_;
  std::pmr::list<Unexpected> unexpected_;
  std::bitset<kFifos> granted_;
  uint64_t pass_ = 0;
  uint64_t offers_ = 0;
  bool moved_ = false;
};

}  // namespace unisono::internal
