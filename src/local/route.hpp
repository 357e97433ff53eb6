// One rank's ends of the two rings between it and a peer. Each ring has one writer and one reader.
#pragma once

#include <optional>
#include <utility>

#include "base/call.hpp"
#include "local/segment.hpp"
#include "reduce/reduce.hpp"

namespace unisono::internal {

// For one thread at a time.
class Route {
 public:
  Route(const Segment& segment, int rank, int peer)
      : segment_(&segment), rank_(rank), peer_(peer) {}

  void wake_peer() const { segment_->seat(peer_).mail_bell.ring(); }

  // Whether a message may travel with its envelope. The peer must keep such messages until they are
  // matched, so only a ringful may be outstanding.
  bool may_send_eagerly(size_t bytes) {
    return bytes <= segment_->cell_bytes() - sizeof(Cell) &&
           has_credit(eager_sent_, eager_matched_seen_, theirs().eager_matched);
  }

  // False if the ring is full.
  bool push(const Envelope& envelope, ConstBytes data = {}) {
    if (!has_credit(cells_written_, cells_read_seen_, theirs().cells_read)) return false;
    Cell& cell = segment_->cell(rank_, peer_, cells_written_);
    cell.envelope = envelope;
    copy(data, data_of(cell));
    if (envelope.kind == Envelope::Kind::eager) ++eager_sent_;
    // Release: pairs with the acquire in peek().
    cell.stamp.store(++cells_written_, std::memory_order_release);
    wake_peer();
    return true;
  }

  // The oldest cell from the peer, if any. It stays valid until pop().
  Cell* peek() const {
    Cell& cell = segment_->cell(peer_, rank_, cells_read_);
    // Acquire: pairs with the release in push().
    return cell.stamp.load(std::memory_order_acquire) == cells_read_ + 1 ? &cell : nullptr;
  }

  void pop() {
    // Release: pairs with the acquire in has_credit(), after which the cell is written again.
    ours().cells_read.store(++cells_read_, std::memory_order_release);
    wake_peer();
  }

  void note_eager_matched() {
    // Relaxed: it guards no memory.
    ours().eager_matched.store(++eager_matched_, std::memory_order_relaxed);
  }

  // Tells the peer that an eager message did not fit. It hears of one at a time.
  void complain(const Envelope& sent, const Envelope& wanted) const {
    if (ours().has_complaint != 0) return;
    ours().sent = sent;
    ours().wanted = wanted;
    ++segment_->seat(peer_).complaints;
    ours().has_complaint = 1;
  }

  // What we sent and what the peer wanted, if it has complained.
  std::optional<std::pair<Envelope, Envelope>> take_complaint() const {
    if (theirs().has_complaint == 0) return std::nullopt;
    const std::pair complaint(theirs().sent, theirs().wanted);
    theirs().has_complaint = 0;
    --segment_->seat(rank_).complaints;
    return complaint;
  }

  static std::byte* data_of(Cell& cell) { return reinterpret_cast<std::byte*>(&cell + 1); }

 private:
  // Reads the peer's line only when the last value seen is not enough.
  static bool has_credit(uint64_t used, uint64_t& seen, const std::atomic<uint64_t>& returned) {
    // Acquire: pairs with the release in pop().
    if (used - seen >= kRingCells) seen = returned.load(std::memory_order_acquire);
    return used - seen < kRingCells;
  }

  Receipt& ours() const { return segment_->receipt(peer_, rank_); }
  Receipt& theirs() const { return segment_->receipt(rank_, peer_); }

  const Segment* segment_;
  int rank_;
  int peer_;
  uint64_t cells_written_ = 0;
  uint64_t cells_read_seen_ = 0;
  uint64_t eager_sent_ = 0;
  uint64_t eager_matched_seen_ = 0;
  uint64_t cells_read_ = 0;
  uint64_t eager_matched_ = 0;
};

}  // namespace unisono::internal
