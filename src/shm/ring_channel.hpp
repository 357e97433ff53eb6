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

  // A core rewrites lines fastest if it was the last to read them, so an answer takes the FIFO that
  // has brought the peer's last stream.
  bool push_stream(Envelope envelope, BulkTransfer& send) override {
    const auto claim = [&](uint8_t index) {
      Fifo& fifo = fifo_at(index, rank_, peer_);
      uint64_t start = fifo.read;
      if (!fifo.promised.compare_exchange_strong(start, start + send.data.size())) return false;
      envelope.fifo = send.fifo = index;
      envelope.id = send.mark = start;
      return push(envelope, {});
    };
    if (send.data.empty() || !has_room()) return false;
    const std::optional<uint8_t> last_read = std::exchange(last_read_, std::nullopt);
    if (last_read && claim(*last_read ^ kSendersFifo)) return true;
    for (uint8_t index = kFifos; index < kFifos + kStreamFifos; ++index) {
      if (claim(index | kSendersFifo)) return true;
    }
    return false;
  }

  bool push(const Envelope& envelope, ConstBytes data) override {
    if (!has_room()) return false;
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
    // Only a sender whose ring is full sleeps on this, and a fence in each pop would cost more.
    if (cells_read_ % 4 == 0) wake_peer();
  }

  void note_eager_matched(size_t /*bytes*/) override {
    // Relaxed: the counter guards no memory.
    ours().eager_matched.store(++eager_matched_, std::memory_order_relaxed);
  }

  void start_receiving(BulkTransfer& receive) override {
    Fifo& fifo = segment_->fifo(rank_, receive.fifo);
    fifo.written = 0;
    fifo.read = 0;
  }

  // After writing the last piece the sender must not touch a granted FIFO again, because the
  // receiver may grant it to another.
  bool send_some(BulkTransfer& send) override {
    if (send.data.empty()) return send.is_done = true;
    Fifo& fifo = fifo_at(send.fifo, rank_, peer_);
    const Bytes piece = next_piece(send);
    // This equals the position. Loading it orders this sender after the FIFO's last one in a way
    // that ThreadSanitizer can see, even if the receiver is another process.
    const uint64_t end =
        (send.position == 0 ? fifo.written.load() : send.mark + send.position) + piece.size();
    const bool wraps = end - send.mark > fifo_bytes();
    if (wraps && end - fifo.read > fifo_bytes()) return false;
    copy(piece, fifo.buffer() + (send.position & (fifo_bytes() - 1)));
    // Release: pairs with the load in receive_some().
    fifo.written.store(end, std::memory_order_release);
    send.position += piece.size();
    send.is_done = send.position == send.data.size();
    if (send.is_done || send.position >= fifo_bytes()) wake_peer();
    return true;
  }

  // A message that fits its FIFO leaves no trace until it is done, so a receive may start again.
  bool receive_some(BulkTransfer& receive) override {
    if (receive.data.empty()) return receive.is_done = true;
    Fifo& fifo = fifo_at(receive.fifo, peer_, rank_);
    if (fifo.written == receive.mark + receive.position) return false;
    const Bytes piece = next_piece(receive);
    const Bytes slot(fifo.buffer() + (receive.position & (fifo_bytes() - 1)), piece.size());
    const bool is_past_cache = receive.data.size() >= caches().last_level_bytes / 4;
    copy(slot, piece.data(), is_past_cache ? Caching::streamed : Caching::cached);
    receive.position += piece.size();
    receive.is_done = receive.position == receive.data.size();
    const bool wraps = receive.data.size() > fifo_bytes();
    if (!wraps && !receive.is_done) return true;

    // While data flows one way, the sender is the next to write these lines. This spoils the data.
    if (last_read_) hand_back_lines(wraps ? slot : Bytes(fifo.buffer(), receive.data.size()));
    if (receive.is_done && receive.fifo >= kFifos) last_read_ = receive.fifo;
    // Release: pairs with the loads in send_some() and push_stream().
    fifo.read.store(receive.mark + receive.position, std::memory_order_release);
    if (wraps) wake_peer();
    return true;
  }

 private:
  // Smaller pieces would overlap more, but each costs a cache miss on the totals.
  Bytes next_piece(const BulkTransfer& transfer) const {
    return window(transfer.data, transfer.position, fifo_bytes() / 4);
  }

  Fifo& fifo_at(uint8_t index, int sender, int receiver) const {
    return segment_->fifo((index & kSendersFifo) != 0 ? sender : receiver, index & ~kSendersFifo);
  }

  size_t fifo_bytes() const { return segment_->fifo_bytes(); }
  bool has_room() { return has_credit(cells_written_, cells_read_seen_, theirs().cells_read); }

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
  std::optional<uint8_t>
      last_read_;  // the FIFO of the last stream, unless this rank has sent since
};

}  // namespace unisono::internal
