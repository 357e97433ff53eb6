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

  void note_eager_matched() override {
    // Relaxed: the counter guards no memory.
    ours().eager_matched.store(++eager_matched_, std::memory_order_relaxed);
  }

  // Writing the first piece overlaps with no reading, but each piece costs a cache miss on the
  // counts.
  size_t slot_bytes_for(size_t message_bytes) const override {
    return std::clamp<size_t>(std::bit_floor(message_bytes / 8), 4 << 10, Fifo::kSlotBytes);
  }

  bool write_slot(uint8_t fifo, uint64_t slot, size_t slot_bytes, ConstBytes piece) override {
    Fifo& pipe = segment_->fifo(peer_, fifo);
    const uint64_t slots = pipe.buffer.size() / slot_bytes;
    // This equals `slot`. Loading it orders this sender after the FIFO's last one in a way that
    // ThreadSanitizer can see, even if the receiver is another process.
    const uint64_t written = pipe.slots_written;
    if (written >= slots && written - pipe.slots_read == slots) return false;
    copy(piece, pipe.slot(slot, slot_bytes));
    pipe.slots_written = slot + 1;
    wake_peer();
    return true;
  }

  void note_slot_read(uint8_t /*fifo*/) override { wake_peer(); }

  void report_mismatch(const MismatchReport& report) override {
    if (ours().has_report != 0) return;
    ours().sent = report.first;
    ours().wanted = report.second;
    ++segment_->state_of(peer_).mismatch_reports;
    ours().has_report = 1;
  }

  std::optional<MismatchReport> take_mismatch() override {
    if (theirs().has_report == 0) return std::nullopt;
    const std::pair report(theirs().sent, theirs().wanted);
    theirs().has_report = 0;
    --segment_->state_of(rank_).mismatch_reports;
    return report;
  }

 private:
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
