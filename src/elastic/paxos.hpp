// The messages with which survivors on several hosts agree on their new group, by single-value
// Paxos.
//
// A rank that calls shrink() starts its Acceptor. The lowest rank that has done so is the proposer.
// The proposer pings all ranks until each has replied or is known to have ended, or until the
// time-out, and then proposes the ranks that replied. The value holds their contacts in the new
// group, so nothing else needs agreeing on.
//
// A quorum is a majority of all ranks but those that are known to have ended without ever voting.
// Two proposers may know of different such ranks, but no voter is among them, so their quorums
// always meet. That holds however late a proposer wakes, so no rank need stay behind to tell it.
//
// The ranks that a caller names as gone count as dead for it. An acceptor votes only for proposers
// that name the same ranks, so each list has an election of its own, with voters of its own.
#pragma once

#include <cstdint>
#include <string>

#include "core/gone_list.hpp"
#include "multihost/transport/control_message.hpp"
#include "net/wire.hpp"

namespace unisono::internal {

// Room for the contacts of the largest communicator.
inline constexpr size_t kMaxPaxosBytes = 256 << 20;

struct PaxosRequest {
  enum class Kind : uint32_t { ping, prepare, accept, decide, conflict };

  std::string to_wire() const {
    return encode(Head{kind, from.caller, ballot, from.ranks.size()}) + encode_all(from.ranks) +
           text;
  }
  static PaxosRequest from_wire(std::string_view wire) {
    ConstBytes rest = std::as_bytes(std::span(wire));
    const auto head = take<Head>(rest);
    GoneList list{head.from};
    while (list.ranks.size() < head.named) list.ranks.push_back(take<int>(rest));
    return {head.kind, std::move(list), head.ballot,
            std::string(wire.substr(wire.size() - rest.size()))};
  }

  struct Head {
    Kind kind;
    int32_t from;
    uint64_t ballot;
    uint64_t named;  // the number of ranks named as gone, which follow
  };

  Kind kind;
  GoneList from;
  uint64_t ballot = 0;
  // In `accept` and `decide`, the value. In `ping`, some of the ranks that are still missing.
  // In `conflict`, a rank with another list than the proposer's, and then that list.
  std::string text = {};
};

struct PaxosReply {
  std::string to_wire() const {
    return encode(state) + bundle({contact, value, encode_all(gone), encode_all(departures)});
  }
  static PaxosReply from_wire(std::string_view wire) {
    const auto state = decode<State>(wire);
    std::vector<std::string> texts = unbundle(wire.substr(sizeof(State)));
    texts.resize(4);
    return {state, std::move(texts[0]), std::move(texts[1]), decode_all<int>(texts[2]),
            decode_all<Departure>(texts[3])};
  }

  // The acceptor's state after it has handled the request.
  struct State {
    uint64_t promised = 0;
    uint64_t accepted = 0;  // the ballot of `value`
    uint32_t decided = 0;
    uint32_t is_overdue = 0;  // whether the time-out of the acceptor's rank has passed
  };

  State state = {};
  std::string contact = {};  // empty if the rank has withdrawn
  std::string value = {};
  std::vector<int> gone = {};              // the ranks that the acceptor's rank names as gone
  std::vector<Departure> departures = {};  // in the reply to a ping
};

}  // namespace unisono::internal
