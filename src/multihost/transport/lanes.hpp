// Spreads the sends of one route over several connections, if the network holds back each alone.
//
// A cloud caps each TCP flow. So a large send goes in pieces, each on the first lane that keeps up.
// If none does, and not because the receiver is slow, the route wants more lanes.
#pragma once

#include <deque>
#include <vector>

#include "multihost/transport/tcp_stream.hpp"

namespace unisono::internal {

class Lanes {
 public:
  static constexpr uint8_t kMost = 8;

  // The first lane carries all messages, and need not be open. Any other must be.
  void add(TcpStream& lane) { lanes_.push_back(&lane); }
  std::span<TcpStream* const> all() const { return lanes_; }
  bool wants_more() const { return wants_more_; }

  // See Transport for these.
  Mark send_message(ConstBytes head, ConstBytes body);
  Mark send(ConstBytes data);
  Mark sent();
  void withdraw() {
    for (const Frame& frame : std::exchange(waiting_, {}))
      withdrawn_at_ = std::min(withdrawn_at_, frame.start);
  }

  // Gives the waiting pieces to lanes, in order, until none has room. With `all`, they queue there.
  void feed(bool all = false);
  bool has_waiting() const { return !waiting_.empty(); }

 private:
  struct Frame {
    Mark start;  // on the route
    size_t bytes;
    Piece piece = {};
    const std::byte* data = nullptr;
    TcpStream* lane = nullptr;
    Mark end_on_lane = 0;
  };

  TcpStream* choose(const Frame& frame);

  std::vector<TcpStream*> lanes_;
  std::deque<Frame> waiting_;
  std::vector<Frame> unsent_;  // that a lane has, and its kernel has not
  Mark queued_ = 0;
  Mark withdrawn_at_ = UINT64_MAX;
  uint32_t sends_ = 0;
  bool wants_more_ = false;
};

}  // namespace unisono::internal
