// The protocol of sends and receives. It never waits: the Mailbox does that.
//
// A small message is eager: it travels with its envelope, and the send is then done. A large one is
// only offered. Once a receive matches the offer, it grants the sender one of its rank's fifos,
// and the data flows through that. Nothing unmatched holds a fifo, so no order of posting can
// deadlock.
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

// Of the transfers that make up a collective across hosts. No user's tag is negative.
inline constexpr int kCollectiveTag = -1;

struct Batch;

struct Operation {
  enum class State : uint8_t {
    unsent,    // a send, before its envelope is in the ring
    offered,   // a send that awaits its answer
    writing,   // a send with a fifo
    sent,      // a send whose data is on its way to another host
    posted,    // a receive with no message yet
    granting,  // a receive that needs a fifo, and room to say so
    refusing,  // a receive that needs room to turn down an offer
    reading,   // a receive with a fifo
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
  bool moved = false;  // since the Mailbox last cleared this
  uint8_t fifo = 0;
  uint64_t id = 0;
  uint64_t slots = 0;  // written or read so far
  uint64_t mark = 0;   // of its channel, once it is `sent`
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
    // Whether any channel has a MismatchReport for us.
    virtual bool has_mismatch_report() const = 0;

   protected:
    ~Peers() = default;
  };

  // `fifos` are this rank's own, which its peers' channels write to.
  Matcher(int rank, int size, Peers& peers, std::span<Fifo, kFifos> fifos,
          std::pmr::memory_resource& memory)
      : rank_(rank),
        size_(size),
        group_(peers),
        fifos_(fifos),
        peers_(size),
        operations_(&memory),
        early_(&memory) {}

  // In the order posted. The caller adds them, and removes those that are done.
  std::pmr::list<Operation>& operations() { return operations_; }

  // Does all that can be done now. False if that is nothing.
  bool advance();

  // The `mismatch` of an eager send that has already completed, if there is one.
  std::optional<Error> take_mismatch();

 private:
  // A message that came before its receive.
  struct Early {
    int source;
    Envelope envelope;
    std::pmr::vector<std::byte> data;
  };

  struct Peer {
    Channel* channel = nullptr;  // from its first use
    uint64_t drained_in = 0;     // these two are passes of advance()
    uint64_t blocked_in = 0;
  };

  Channel& channel_to(int rank);
  std::pmr::list<Operation>::iterator first_fresh();
  void match_early(Operation& receive);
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
  std::pmr::list<Early> early_;
  std::bitset<kFifos> lent_;
  uint64_t pass_ = 0;
  uint64_t offers_ = 0;
  bool moved_ = false;
};

}  // namespace unisono::internal
