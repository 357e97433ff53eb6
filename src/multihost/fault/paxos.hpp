// How the survivors on several hosts agree on their new group: Paxos, for a single value.
//
// A rank that calls shrink opens its ballot box, and its Acceptor is then an acceptor. The first
// rank that has opened is the proposer. It calls the roll until every rank has answered or is dead,
// or time is up, and then proposes those who answered. The value holds their new contacts, so
// nothing else needs agreeing on.
//
// A quorum is a majority of the ranks that are not known to be dead, and the only proof of death is
// that a rank's host refuses a connection to its box. Silence proves nothing.
#pragma once

#include <cstdint>
#include <string>

#include "core/token.hpp"
#include "net/wire.hpp"

namespace unisono::internal {

// Where a rank's ballot box is, and what its callers must show.
struct AcceptorAddress {
  std::string address;
  Token secret;
};

// Room for the contacts of the largest communicator.
inline constexpr size_t kMaxPaxosBytes = 256 << 20;

struct PaxosRequest {
  enum class Kind : uint32_t { roll_call, prepare, accept, decide };

  std::string to_wire() const { return encode(Head{kind, from, ballot}) + text; }
  static PaxosRequest from_wire(std::string_view wire) {
    const auto head = decode<Head>(wire);
    return {head.kind, head.from, head.ballot, std::string(wire.substr(sizeof(Head)))};
  }

  struct Head {
    Kind kind;
    int32_t from;
    uint64_t ballot;
  };

  Kind kind;
  int from;
  uint64_t ballot = 0;
  std::string text = {};  // a value, or in a roll call some of the ranks that are missing
};

struct PaxosReply {
  std::string to_wire() const { return encode(state) + bundle({contact, value}); }
  static PaxosReply from_wire(std::string_view wire) {
    const auto state = decode<State>(wire);
    std::vector<std::string> texts = unbundle(wire.substr(sizeof(State)));
    texts.resize(2);
    return {state, std::move(texts[0]), std::move(texts[1])};
  }

  // The acceptor's, once it has dealt with the request.
  struct State {
    uint64_t promised = 0;
    uint64_t accepted = 0;  // the ballot of `value`
    uint32_t decided = 0;
    uint32_t is_overdue = 0;  // its rank's time-out has passed
  };

  State state = {};
  std::string contact = {};  // empty if the rank has given up
  std::string value = {};
};

}  // namespace unisono::internal
