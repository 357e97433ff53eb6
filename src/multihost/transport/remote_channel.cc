#include "multihost/transport/remote_channel.hpp"

#include "net/wire.hpp"
#include "reduce/reduce.hpp"

namespace unisono::internal {

void FarRoute::hear(const NoteHead& head, ConstBytes body) {
  if (head.kind == NoteKind::envelope) {
    std::vector<std::byte>& cell = cells_.emplace_back(offsetof(Cell, envelope));
    cell.insert(cell.end(), body.begin(), body.end());
    if (take<Envelope>(body).kind != Envelope::Kind::eager) return;
    ++ours_.arrived;
    send_receipt();
  } else if (head.kind == NoteKind::slot) {
    Channel& channel = member_.segment().channel(member_.local_rank(), head.channel % kChannels);
    copy(window(body, 0, Channel::kSlotBytes),
         channel.slots.at(channel.slots_written % Channel::kSlots).data());
    ++channel.slots_written;
    ++ours_.arrived;
  } else if (head.kind == NoteKind::receipt) {
    theirs_ = take<Receipt>(body);
    if (head.channel < kChannels) ++slots_read_.at(head.channel);
  } else if (!complaint_) {
    const auto sent = take<Envelope>(body);
    complaint_.emplace(sent, take<Envelope>(body));
    ++member_.seat().complaints;
  }
}

void FarRoute::send_receipt(uint8_t channel) {
  link_.tell(peer_, as_wire(NoteHead{NoteKind::receipt, channel}), as_wire(ours_));
}

// The peer reports its matches in batches, so it is allowed a batch more than a ring holds.
bool FarRoute::may_send_eagerly(size_t bytes) {
  constexpr size_t kEagerBytes = 4096;
  const std::scoped_lock lock(mutex_);
  return bytes <= kEagerBytes && eager_sent_ - theirs_.eager_matched < 2 * kRingCells;
}

void FarRoute::note_eager_matched() {
  const std::scoped_lock lock(mutex_);
  if (++ours_.eager_matched % kRingCells == 0) send_receipt();
}

bool FarRoute::push(const Envelope& envelope, ConstBytes data) {
  const std::pair head(NoteHead{NoteKind::envelope}, envelope);
  const std::scoped_lock lock(mutex_);
  link_.tell(peer_, std::as_bytes(std::span(&head, 1)), data);
  if (envelope.kind == Envelope::Kind::eager) ++eager_sent_, ++data_sent_;
  return true;
}

Cell* FarRoute::peek() {
  const std::scoped_lock lock(mutex_);
  return cells_.empty() ? nullptr : reinterpret_cast<Cell*>(cells_.front().data());
}

void FarRoute::pop() {
  const std::scoped_lock lock(mutex_);
  cells_.pop_front();
}

bool FarRoute::write_slot(uint8_t channel, uint64_t slot, ConstBytes piece) {
  const std::scoped_lock lock(mutex_);
  if (slot == 0) slots_read_.at(channel) = 0;
  if (slot - slots_read_.at(channel) == Channel::kSlots) return false;
  link_.tell(peer_, as_wire(NoteHead{NoteKind::slot, channel}), piece);
  ++data_sent_;
  return true;
}

void FarRoute::note_slot_read(uint8_t channel) {
  const std::scoped_lock lock(mutex_);
  send_receipt(channel);
}

bool FarRoute::has_delivered(uint64_t mark) {
  const std::scoped_lock lock(mutex_);
  return theirs_.arrived >= mark;
}

void FarRoute::complain(const Complaint& complaint) {
  const std::scoped_lock lock(mutex_);
  link_.tell(peer_, as_wire(NoteHead{NoteKind::complaint}),
             as_wire(std::array{complaint.first, complaint.second}));
}

std::optional<Route::Complaint> FarRoute::take_complaint() {
  const std::scoped_lock lock(mutex_);
  if (complaint_) --member_.seat().complaints;
  return std::exchange(complaint_, std::nullopt);
}

}  // namespace unisono::internal
