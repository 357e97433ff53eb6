// The state machine that takes each send and receive from posted to done.
#include "p2p/matcher.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "core/errors.hpp"
#include "reduce/reduce.hpp"

namespace unisono::internal {
namespace {

using State = Operation::State;
using Kind = Envelope::Kind;

Envelope envelope_of(Kind kind, const Operation& operation) {
  const ConstBuffer buffer = operation.transfer.buffer();
  return {kind,           static_cast<uint8_t>(buffer.dtype()),
          operation.fifo, operation.transfer.tag(),
          buffer.count(), operation.id};
}

Bytes bytes_of(const Operation& operation) {
  // The cast is safe: a receive was given a writable buffer, and a send never writes.
  const ConstBuffer buffer = operation.transfer.buffer();
  return {static_cast<std::byte*>(const_cast<void*>(buffer.data())), buffer.bytes()};
}

bool accepts(const Operation& receive, int source, const Envelope& envelope) {
  return receive.state == State::posted && receive.transfer.tag() == envelope.tag &&
         (receive.peer == source || receive.peer == any_source);
}

Error message_mismatch(int sender, const Envelope& sent, int receiver, const Envelope& wanted) {
  const auto contents = [](const Envelope& envelope) {
    return fmt::format("{} of {}", name_elements(envelope.count),
                       to_string(static_cast<DType>(envelope.dtype)));
  };
  return {Code::mismatch,
          fmt::format("send with tag {}: rank {} sent {}, but rank {} expected {}", sent.tag,
                      sender, contents(sent), receiver, contents(wanted)),
          {sender, receiver}};
}

// The part of the message that the operation's next slot holds.
Bytes next_piece(const Operation& operation) {
  return window(bytes_of(operation), operation.slots * Fifo::kSlotBytes, Fifo::kSlotBytes);
}

}  // namespace

Channel& Matcher::channel_to(int rank) {
  Channel*& channel = peers_[rank].channel;
  if (channel == nullptr) channel = &group_.open_channel(rank);
  return *channel;
}

bool Matcher::advance() {
  ++pass_;
  moved_ = false;
  // Unexpected messages are older than any still in the rings, so new receives look at them first.
  // A receive needs to look only once, because every later message is tried against the posted
  // receives before it joins the unexpected ones.
  for (auto fresh = first_fresh(); fresh != operations_.end(); ++fresh) match_unexpected(*fresh);
  for (Operation& operation : operations_) {
    if (operation.peer == any_source) {
      // Start at a different rank in each pass, so that a busy sender cannot starve the others.
      const auto size = static_cast<uint64_t>(size_);
      for (uint64_t i = 0; i < size && operation.state == State::posted; ++i) {
        drain(static_cast<int>((pass_ + i) % size));
      }
    } else if (operation.state != State::done && operation.state != State::unsent) {
      drain(operation.peer);
    }
    if (step(operation)) operation.moved = moved_ = true;
  }
  return moved_;
}

std::pmr::list<Operation>::iterator Matcher::first_fresh() {
  auto first = operations_.end();
  while (first != operations_.begin() && std::prev(first)->fresh) (--first)->fresh = false;
  return first;
}

void Matcher::match_unexpected(Operation& receive) {
  if (receive.state != State::posted) return;
  const auto found = std::ranges::find_if(unexpected_, [&](const Unexpected& message) {
    return accepts(receive, message.source, message.envelope);
  });
  if (found == unexpected_.end()) return;
  match(receive, found->source, found->envelope, found->data.data());
  unexpected_.erase(found);
}

void Matcher::drain(int source) {
  Peer& peer = peers_[source];
  if (std::exchange(peer.drained_in, pass_) == pass_) return;
  for (size_t taken = 0; taken < kRingCells; ++taken) {
    Cell* cell = channel_to(source).peek();
    if (cell == nullptr) return;
    if (cell->envelope.kind == Kind::eager || cell->envelope.kind == Kind::offer) {
      take_message(source, *cell);
    } else {
      take_answer(cell->envelope, source);
    }
    channel_to(source).pop();
    moved_ = true;
  }
}

void Matcher::take_message(int source, Cell& cell) {
  const Envelope& envelope = cell.envelope;
  const std::byte* data = Channel::data_of(cell);
  for (Operation& receive : operations_) {
    if (accepts(receive, source, envelope)) return match(receive, source, envelope, data);
  }
  const size_t bytes = envelope.kind == Kind::eager
                           ? envelope.count * size_of(static_cast<DType>(envelope.dtype))
                           : 0;
  unexpected_.push_back({source, envelope, {data, data + bytes, unexpected_.get_allocator()}});
}

void Matcher::take_answer(const Envelope& answer, int source) {
  const auto send = std::ranges::find_if(operations_, [&](const Operation& operation) {
    return operation.state == State::offered && operation.id == answer.id;
  });
  if (send == operations_.end()) return;
  send->moved = true;
  send->fifo = answer.fifo;
  send->state = answer.kind == Kind::grant ? State::writing : State::done;
  if (answer.kind == Kind::refusal) {
    send->error = message_mismatch(rank_, envelope_of(Kind::offer, *send), source, answer);
  }
}

void Matcher::match(Operation& receive, int source, const Envelope& envelope,
                    const std::byte* data) {
  receive.moved = moved_ = true;
  receive.peer = source;
  receive.id = envelope.id;
  if (int* sender = receive.transfer.sender()) *sender = source;

  const Envelope wanted = envelope_of(Kind::refusal, receive);
  const bool fits = envelope.count == wanted.count && envelope.dtype == wanted.dtype;
  if (!fits) receive.error = message_mismatch(source, envelope, rank_, wanted);
  if (envelope.kind == Kind::offer) {
    receive.state = fits ? State::granting : State::refusing;
    return;
  }
  Channel& channel = channel_to(source);
  if (fits) {
    copy({data, bytes_of(receive).size()}, bytes_of(receive).data());
  } else {
    channel.report_mismatch({envelope, wanted});
  }
  channel.note_eager_matched();
  receive.state = State::done;
}

bool Matcher::step(Operation& operation) {
  switch (operation.state) {
    case State::unsent:
      return send_envelope(operation);
    case State::granting:
    case State::refusing:
      return answer(operation);
    case State::writing:
      return write(operation);
    case State::sent:
      if (is_delivered(operation)) operation.state = State::done;
      return operation.state == State::done;
    case State::reading:
      return read(operation);
    default:
      return false;
  }
}

bool Matcher::send_envelope(Operation& send) {
  Peer& peer = peers_[send.peer];
  if (peer.blocked_in == pass_) return false;  // a send must not overtake an earlier one
  const ConstBytes data = bytes_of(send);
  const bool eager = channel_to(send.peer).may_send_eagerly(data.size());
  send.id = ++offers_;
  if (!channel_to(send.peer).push(envelope_of(eager ? Kind::eager : Kind::offer, send),
                                  eager ? data : ConstBytes())) {
    // The ring is full. The peer may be stuck sending to this rank too, so drain its messages.
    peer.blocked_in = pass_;
    drain(send.peer);
    return false;
  }
  send.state = State::offered;
  if (eager) finish_sending(send);
  return true;
}

bool Matcher::answer(Operation& receive) {
  Channel& channel = channel_to(receive.peer);
  if (receive.state == State::refusing) {
    if (!channel.push(envelope_of(Kind::refusal, receive), {})) return false;
    receive.state = State::done;
    return true;
  }
  if (granted_.all()) return false;
  for (receive.fifo = 0; granted_[receive.fifo];) ++receive.fifo;
  Fifo& fifo = fifos_[receive.fifo];
  fifo.slots_written = 0;
  fifo.slots_read = 0;
  if (!channel.push(envelope_of(Kind::grant, receive), {})) return false;
  granted_.set(receive.fifo);
  receive.state = State::reading;
  return true;
}

// Even an empty message fills one slot. After writing the last slot the sender must not touch the
// FIFO again, because the receiver may grant it to another sender.
bool Matcher::write(Operation& send) {
  if (!channel_to(send.peer).write_slot(send.fifo, send.slots, next_piece(send))) return false;
  ++send.slots;
  if (next_piece(send).empty()) finish_sending(send);
  return true;
}

// A peer may take the data and then leave or die, and its acknowledgement may be lost. So a send
// also counts as delivered if the peer has left, or if the send is part of a collective and the
// peer is dead.
bool Matcher::is_delivered(const Operation& send) {
  if (channel_to(send.peer).has_delivered(send.mark)) return true;
  const Presence presence = group_.presence_of(send.peer);
  return presence == Presence::left ||
         (presence == Presence::dead && send.transfer.tag() == kCollectiveTag);
}

void Matcher::finish_sending(Operation& send) {
  Channel& channel = channel_to(send.peer);
  send.mark = channel.mark();
  send.state = channel.has_delivered(send.mark) ? State::done : State::sent;
}

bool Matcher::read(Operation& receive) {
  Fifo& fifo = fifos_[receive.fifo];
  if (fifo.slots_written == receive.slots) return false;
  const Bytes piece = next_piece(receive);
  copy({fifo.slots.at(receive.slots % Fifo::kSlots).data(), piece.size()}, piece.data());
  fifo.slots_read = ++receive.slots;
  channel_to(receive.peer).note_slot_read(receive.fifo);
  if (next_piece(receive).empty()) {
    granted_.reset(receive.fifo);
    receive.state = State::done;
  }
  return true;
}

std::optional<Error> Matcher::take_mismatch() {
  for (int peer = 0; group_.has_mismatch_report() && peer < size_; ++peer) {
    if (const auto report = channel_to(peer).take_mismatch()) {
      const Error error = message_mismatch(rank_, report->first, peer, report->second);
      return Error(error.code(), fmt::format("an earlier {}", error.what()), {rank_, peer});
    }
  }
  return std::nullopt;
}

}  // namespace unisono::internal
