// Matches sends with receives, over any transport. The Matcher never blocks: the Mailbox does the
// waiting.
//
// A small message is eager: the data travels with its envelope, and the send is then done. A larger
// one is a stream: the data follows at once, through one of the sender's few FIFOs. If unmatched
// messages hold all those, or the receiver is on another host, the envelope is only an offer. Once
// a receive matches it, the receiver grants one of its own FIFOs, or the network. No unmatched
// message holds those, so no order of posting can deadlock.
#pragma once

#include <bitset>
#include <map>
#include <memory_resource>
#include <optional>
#include <utility>
#include <vector>

#include <unisono/transfer.hpp>

#include "core/health.hpp"
#include "p2p/channel.hpp"

namespace unisono::internal {

// The tag of the transfers that a collective across hosts makes within a host. Users' tags are
// never negative.
inline constexpr int kCollectiveTag = -1;

struct Batch;

inline Envelope envelope_of(Envelope::Kind kind, const Transfer& transfer) {
  const ConstBuffer buffer = transfer.buffer();
  return {kind, 0, static_cast<uint16_t>(buffer.dtype()), transfer.tag(), buffer.count(), 0};
}

// The cast is safe: a receive was given a writable buffer, and a send never writes.
inline Bytes bytes_of(const Transfer& transfer) {
  const ConstBuffer buffer = transfer.buffer();
  return {static_cast<std::byte*>(const_cast<void*>(buffer.data())), buffer.bytes()};
}

// If `receive` can take the message, tells its caller of it, and returns where the data goes.
inline std::optional<Bytes> accept(const Transfer& receive, int source, const Envelope& sent) {
  const ConstBuffer out = receive.buffer();
  size_t* count = receive.count();
  if (sent.dtype != static_cast<uint16_t>(out.dtype()) ||
      (count != nullptr ? sent.count > out.count() : sent.count != out.count()))
    return std::nullopt;
  if (int* sender = receive.sender()) *sender = source;
  if (count != nullptr) *count = sent.count;
  return bytes_of(receive).first(sent.count * size_of(out.dtype()));
}

struct Operation {
  Operation(const Transfer& what, Batch& owner, bool& has_moved)
      : transfer(what), batch(&owner), moved(&has_moved), peer(what.peer()) {}

  Transfer transfer;
  Batch* batch;
  bool* moved;  // set whenever the operation makes progress
  int peer;     // any_source until a message is matched
  bool is_done = false;
  uint64_t id = 0;    // of its offer; for a receive that has no message yet, its place in line
  BulkTransfer bulk;  // an eager send uses only its mark
  std::optional<Error> error;
  Operation* next = nullptr;  // in the OperationQueue that holds it
};

// First in, first out. It links the operations themselves, so it never allocates.
class OperationQueue {
 public:
  Operation* front() const { return first_; }

  void push(Operation& operation) {
    operation.next = nullptr;
    (first_ == nullptr ? first_ : last_->next) = &operation;
    last_ = &operation;
  }

  // Null if the queue is empty.
  Operation* pop() { return first_ == nullptr ? nullptr : std::exchange(first_, first_->next); }

 private:
  Operation* first_ = nullptr;
  Operation* last_ = nullptr;
};

// A pending operation is in exactly one queue or index, according to what it waits for. So the cost
// of progress does not grow with the number that are pending. For one thread at a time.
class Matcher {
 public:
  // The other ranks, on whatever transport reaches each.
  class Peers {
   public:
    // Called once for each rank, at first use.
    virtual Channel& open_channel(int rank) = 0;
    virtual Presence presence_of(int rank) const = 0;

   protected:
    ~Peers() = default;
  };

  Matcher(int rank, int size, Peers& peers, std::pmr::memory_resource& memory)
      : rank_(rank),
        size_(size),
        group_(peers),
        peers_(size),
        posted_(&memory),
        unexpected_(&memory),
        offered_(&memory) {
    busy_peers_.reserve(size);
  }

  // The caller keeps `operation` alive until take_done() has returned it, or until clear().
  void post(Operation& operation) noexcept {
    sends_ += operation.transfer.is_send() ? 1 : 0;
    fresh_.push(operation);
  }
  // The next operation that has ended, or null.
  Operation* take_done() { return done_.pop(); }
  // Ends a receive with `error`, unless it has been matched. Returns whether it did.
  bool cancel(Operation& receive, const Error& error);
  // Forgets all pending operations.
  void clear();

  bool has_sends() const { return sends_ != 0; }
  bool has_unexpected() const { return !unexpected_.empty(); }

  // Makes all the progress that is possible without blocking. Returns false if there was none.
  // Throws if a message differs from its receive. The group must then fail, since the send, or
  // others of its batch, may have completed: a retry would pair the wrong messages.
  bool advance();

 private:
  // Orders receives, and messages, by tag, then by source, and then by age.
  struct Key {
    int tag;
    int source;
    uint64_t age;

    auto operator<=>(const Key&) const = default;
  };

  // An unexpected message, in MPI's sense: one that arrived before a matching receive was posted.
  struct Unexpected {
    Envelope envelope;
    std::pmr::vector<std::byte> data;
  };

  struct Peer {
    Channel* channel = nullptr;  // opened at first use
    size_t pending = 0;          // operations with this peer
    bool is_busy = false;        // listed in `busy_peers_`
    OperationQueue unsent = {};  // sends whose envelope is not yet in the ring
    OperationQueue sent = {};    // sends whose data is on its way to another host
  };

  Channel& channel_to(int rank);
  void add_pending(int peer);
  void note_progress(Operation& operation);
  void finish(Operation& operation);

  void admit(Operation& operation);
  void serve(int rank);
  void drain(int source);
  void take_message(int source, Cell& cell);
  void take_answer(const Envelope& answer, int source);
  void match(Operation& receive, int source, const Envelope& envelope, const std::byte* data);
  bool send_envelope(OperationQueue& unsent);
  void answer_offers();
  void move_data(Operation& operation);
  void finish_sending(Operation& send);
  bool is_delivered(const Operation& send);

  int rank_;
  int size_;
  Peers& group_;
  std::vector<Peer> peers_;
  std::vector<int> busy_peers_;
  size_t any_source_receives_ = 0;
  size_t sends_ = 0;  // pending

  OperationQueue fresh_;                   // not yet seen by advance()
  std::pmr::map<Key, Operation*> posted_;  // receives that have no message yet
  std::pmr::map<Key, Unexpected> unexpected_;
  std::pmr::map<uint64_t, Operation*> offered_;  // sends that wait for a grant, by id
  OperationQueue answering_;                     // receives that have yet to grant
  OperationQueue streaming_;                     // operations that are moving bulk data
  OperationQueue done_;

  std::bitset<kFifos> granted_;
  uint64_t pass_ = 0;
  uint64_t last_id_ = 0;
  bool moved_ = false;
};

}  // namespace unisono::internal
