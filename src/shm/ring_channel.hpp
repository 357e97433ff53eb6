// A Channel over shared memory: one rank's ends of the two rings between that rank and a peer. Each
// ring has one writer and one reader.
#pragma once

#include <optional>
#include <utility>

#include "core/call.hpp"
#include "p2p/channel.hpp"
#include "reduce/reduce.hpp"
#include "shm/segment.hpp"

namespace unisono::internal {

class RingChannel final : public Channel {
 public:
  // `rank` and `peer` are local ranks.
  RingChannel(const Segment& segment, int rank, int peer)
      : segment_(&segment), rank_(rank), peer_(peer) {}

  bool fits_a_cell(size_t bytes) const { return bytes <= segment_->cell_bytes() - sizeof(Cell); }

  bool may_send_eagerly(size_t bytes) override {
    return fits_a_cell(bytes) &&
           has_credit(eager_sent_, eager_matched_seen_, theirs().eager_matched);
  }

  bool push(const Envelope& envelope, ConstBytes data) override {
    if (!has_credit(cells_written_, cells_read_seen_, theirs().cells_read)) return false;
    Cell& cell = segment_->cell(rank_, peer_, cells_written_);
    cell.envelope = envelope;
    copy(data, data_of(cell));
    if (envelope.kind == Envelope::Kind::eager) ++eager_sent_;
    // Release: pairs with the acquire in peek().
    cell.stamp.store(++cells_written_, std::memory_order_release);
    wake_peer();
    // The peer still caches the next cell. Its first line is the one that the peer polls.
    const auto* next = reinterpret_cast<std::byte*>(&segment_->cell(rank_, peer_, cells_written_));
    for (size_t at = kLinePair; at < sizeof(Cell) + data.size(); at += kCacheLine)
      prefetch_to_write(next + at);
    return true;
  }

  Cell* peek() override {
    Cell& cell = segment_->cell(peer_, rank_, cells_read_);
    // Acquire: pairs with the release in push().
    return cell.stamp.load(std::memory_order_acquire) == cells_read_ + 1 ? &cell : nullptr;
  }

  void pop() override {
    // Release: pairs with the acquire in has_credit(), after which the sender may reuse the cell.
    ours().cells_read.store(++cells_read_, std::memory_order_release);
    wake_peer();
  }

  void note_eager_matched(size_t /*bytes*/) override {
    // Relaxed: the counter guards no memory.
    ours().eager_matched.store(++eager_matched_, std::memory_order_relaxed);
  }

  void start_receiving(BulkTransfer& receive) override {
    Fifo& fifo = segment_->fifo(rank_, receive.fifo);
    fifo.slots_written = 0;
    fifo.slots_read = 0;
  }

  // A transfer's position counts slots, and even an empty message fills one. After writing the last
  // slot the sender must not touch the FIFO again, because the receiver may grant it to another.
  bool send_some(BulkTransfer& send) override {
    Fifo& fifo = segment_->fifo(peer_, send.fifo);
    const size_t slot_bytes = slot_bytes_for(send);
    const uint64_t slots = fifo.buffer.size() >> std::countr_zero(slot_bytes);
    // This equals the position. Loading it orders this sender after the FIFO's last one in a way
    // that ThreadSanitizer can see, even if the receiver is another process.
    const uint64_t written = fifo.slots_written;
    if (written >= slots && written - fifo.slots_read == slots) return false;
    copy(next_piece(send), fifo.slot(send.position, slot_bytes));
    fifo.slots_written = ++send.position;
    wake_peer();
    send.is_done = next_piece(send).empty();
    return true;
  }

  bool receive_some(BulkTransfer& receive) override {
    Fifo& fifo = segment_->fifo(rank_, receive.fifo);
    if (fifo.slots_written == receive.position) return false;
    const Bytes piece = next_piece(receive);
    const Bytes slot(fifo.slot(receive.position, slot_bytes_for(receive)), piece.size());
    const bool is_past_cache = receive.data.size() >= caches().last_level_bytes / 4;
    copy(slot, piece.data(), is_past_cache ? Caching::streamed : Caching::cached);
    hand_back_lines(slot);
    fifo.slots_read = ++receive.position;
    wake_peer();
    receive.is_done = next_piece(receive).empty();
    return true;
  }

 private:
  // Writing the first piece overlaps with no reading, but each piece costs a cache miss on the
  // counts.
  static size_t slot_bytes_for(const BulkTransfer& transfer) {
    return std::clamp<size_t>(std::bit_floor(transfer.data.size() / 8), 4 << 10, Fifo::kSlotBytes);
  }

  // The part of the message that the transfer's next slot holds.
  static Bytes next_piece(const BulkTransfer& transfer) {
    const size_t slot_bytes = slot_bytes_for(transfer);
    return window(transfer.data, transfer.position * slot_bytes, slot_bytes);
  }

  void wake_peer() const { segment_->state_of(peer_).p2p_bell.ring(); }

  // Whether fewer than kRingCells are outstanding. `seen` caches the peer's counter `returned`, so
  // the peer's cache line is read only when the cached value gives no credit.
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
