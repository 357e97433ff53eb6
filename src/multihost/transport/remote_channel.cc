// Point-to-point traffic and its flow control, over control messages.
#include "multihost/transport/remote_channel.hpp"

#include "net/wire.hpp"
#include "reduce/reduce.hpp"

namespace unisono::internal {

void RemoteChannel::on_control_message(const ControlHeader& head, ConstBytes body) {
  if (head.kind == ControlKind::envelope) {
    std::vector<std::byte>& cell = cells_.emplace_back(offsetof(Cell, envelope));
    cell.insert(cell.end(), body.begin(), body.end());
    if (take<Envelope>(body).kind != Envelope::Kind::eager) return;
    ++ours_.arrived;
    send_receipt();
  } else if (head.kind == ControlKind::slot) {
    Fifo& fifo = member_.segment().fifo(member_.local_rank(), head.fifo % kFifos);
    copy(window(body, 0, Fifo::kSlotBytes), fifo.slot(fifo.slots_written, Fifo::kSlotBytes));
    ++fifo.slots_written;
    ++ours_.arrived;
  } else if (head.kind == ControlKind::receipt) {
    theirs_ = take<Receipt>(body);
    if (head.fifo < kFifos) ++slots_read_.at(head.fifo);
  } else if (!report_) {
    const auto sent = take<Envelope>(body);
    report_.emplace(sent, take<Envelope>(body));
    ++member_.state().mismatch_reports;
  }
}

void RemoteChannel::send_receipt(uint8_t fifo) {
  transport_.send_control(peer_, as_wire(ControlHeader{ControlKind::receipt, fifo}),
                          as_wire(ours_));
}

// The peer reports its matches in batches of kRingCells, so the limit is one batch more than a
// shared-memory ring holds.
bool RemoteChannel::may_send_eagerly(size_t bytes) {
  constexpr size_t kEagerBytes = 4096;
  const std::scoped_lock lock(mutex_);
  return bytes <= kEagerBytes && eager_sent_ - theirs_.eager_matched < 2 * kRingCells;
}

void RemoteChannel::note_eager_matched() {
  const std::scoped_lock lock(mutex_);
  if (++ours_.eager_matched % kRingCells == 0) send_receipt();
}

bool RemoteChannel::push(const Envelope& envelope, ConstBytes data) {
  const std::pair head(ControlHeader{ControlKind::envelope}, envelope);
  const std::scoped_lock lock(mutex_);
  transport_.send_control(peer_, std::as_bytes(std::span(&head, 1)), data);
  if (envelope.kind == Envelope::Kind::eager) ++eager_sent_, ++data_sent_;
  return true;
}

Cell* RemoteChannel::peek() {
  const std::scoped_lock lock(mutex_);
  return cells_.empty() ? nullptr : reinterpret_cast<Cell*>(cells_.front().data());
}

void RemoteChannel::pop() {
  const std::scoped_lock lock(mutex_);
  cells_.pop_front();
}

bool RemoteChannel::write_slot(uint8_t fifo, uint64_t slot, size_t /*slot_bytes*/,
                               ConstBytes piece) {
  const std::scoped_lock lock(mutex_);
  if (slot == 0) slots_read_.at(fifo) = 0;
  if (slot - slots_read_.at(fifo) == Fifo::kSlots) return false;
  transport_.send_control(peer_, as_wire(ControlHeader{ControlKind::slot, fifo}), piece);
  ++data_sent_;
  return true;
}

void RemoteChannel::note_slot_read(uint8_t fifo) {
  const std::scoped_lock lock(mutex_);
  send_receipt(fifo);
}

bool RemoteChannel::has_delivered(uint64_t mark) {
  const std::scoped_lock lock(mutex_);
  return theirs_.arrived >= mark;
}

void RemoteChannel::report_mismatch(const MismatchReport& report) {
  const std::scoped_lock lock(mutex_);
  transport_.send_control(peer_, as_wire(ControlHeader{ControlKind::mismatch}),
                          as_wire(std::array{report.first, report.second}));
}

std::optional<Channel::MismatchReport> RemoteChannel::take_mismatch() {
  const std::scoped_lock lock(mutex_);
  if (report_) --member_.state().mismatch_reports;
  return std::exchange(report_, std::nullopt);
}

}  // namespace unisono::internal
