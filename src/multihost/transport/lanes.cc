// Cuts sends into pieces, and chooses a lane for each.
#include "multihost/transport/lanes.hpp"

namespace unisono::internal {

Mark Lanes::send_message(ConstBytes head, ConstBytes body) {
  TcpStream& lane = *lanes_[0];
  const size_t bytes = head.size() + body.size();
  if (const Mark end = lane.send_message(head, body); lane.sent() < end)
    unsent_.push_back({.start = queued_, .bytes = bytes, .lane = &lane, .end_on_lane = end});
  return queued_ += bytes;
}

Mark Lanes::send(ConstBytes data) {
  const uint32_t is_whole = data.size() <= Piece::kBytes ? 1 : 0;
  for (uint32_t index = 0; index * Piece::kBytes < data.size(); ++index) {
    const ConstBytes part = window(data, index * Piece::kBytes, Piece::kBytes);
    waiting_.push_back({queued_, part.size(), {sends_, index, is_whole}, part.data()});
    queued_ += part.size();
  }
  ++sends_;
  feed();
  return queued_;
}

void Lanes::feed(bool all) {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    Frame& frame = waiting_.front();
    frame.lane = all ? lanes_[0] : choose(frame);
    if (frame.lane == nullptr) return;
    frame.end_on_lane = frame.lane->send({frame.data, frame.bytes}, frame.piece);
    if (frame.lane->sent() < frame.end_on_lane) unsent_.push_back(frame);
  }
}

// Returns null only if a lane's socket is full, or yet to open. So an event is sure to follow.
TcpStream* Lanes::choose(const Frame& frame) {
  constexpr size_t kLeastToSpread = 96 << 10;
  if (frame.bytes < kLeastToSpread) return lanes_[0];
  TcpStream* emptiest = nullptr;
  size_t least = SIZE_MAX;
  for (TcpStream* lane : lanes_) {
    if (!lane->connection()) return nullptr;
    const Connection::Flow flow = lane->connection()->flow();
    const bool keeps_up = flow.unacknowledged < kLeastToSpread || flow.is_held_by_receiver;
    if (keeps_up) return lane->has_sends() ? nullptr : lane;
    if (lane->has_sends() || flow.unacknowledged >= least) continue;
    emptiest = lane;
    least = flow.unacknowledged;
  }
  wants_more_ = true;
  return emptiest;
}

Mark Lanes::sent() {
  std::erase_if(unsent_,
                [](const Frame& frame) { return frame.lane->sent() >= frame.end_on_lane; });
  Mark least = std::min(waiting_.empty() ? queued_ : waiting_.front().start, withdrawn_at_);
  for (const Frame& frame : unsent_) {
    const size_t left = std::min(frame.end_on_lane - frame.lane->sent(), frame.bytes);
    least = std::min(least, frame.start + frame.bytes - left);
  }
  return least;
}

}  // namespace unisono::internal
