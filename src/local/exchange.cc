#include "local/exchange.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace unisono::internal {
namespace {

using State = Operation::State;
using Kind = Envelope::Kind;

Envelope envelope_of(Kind kind, const Operation& operation) {
  const ConstBuffer buffer = operation.transfer.buffer();
  return {kind,
          static_cast<uint8_t>(buffer.dtype()),
          operation.channel,
          operation.transfer.tag(),
          buffer.count(),
          operation.id};
}

Bytes bytes_of(const Operation& operation) {
  // A receive was given a writable buffer, and a send does not write.
  const ConstBuffer buffer = operation.transfer.buffer();
  return {static_cast<std::byte*>(const_cast<void*>(buffer.data())), buffer.bytes()};
}

bool accepts(const Operation& receive, int source, const Envelope& envelope) {
  return receive.state == State::posted && receive.transfer.tag() == envelope.tag &&
         (receive.peer == source || receive.peer == any_source);
}

Error misfit(int sender, const Envelope& sent, int receiver, const Envelope& wanted) {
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
  return window(bytes_of(operation), operation.slots * Channel::kSlotBytes, Channel::kSlotBytes);
}

}  // namespace

Exchange::Exchange(const Member& member, std::pmr::memory_resource& memory)
    : member_(member), operations_(&memory), early_(&memory) {
  peers_.resize(member.ranks());
  rings_.reserve(member.size());
  for (int seat = 0; seat < member.size(); ++seat) {
    peers_[member.number_of(seat)].route =
        &rings_.emplace_back(member.segment(), member.rank(), seat);
  }
}

Route& Exchange::route_to(int rank) {
  Route*& route = peers_[rank].route;
  if (route == nullptr) route = &member_.outside()->route_to(rank);
  return *route;
}

bool Exchange::advance() {
  ++pass_;
  moved_ = false;
  // Messages that came early are older than any in the rings, so they are matched first. A receive
  // that found none never will: from then on, each message is shown to it before being put by.
  for (auto fresh = first_fresh(); fresh != operations_.end(); ++fresh) match_early(*fresh);
  for (Operation& operation : operations_) {
    if (operation.peer == any_source) {
      // Start with another rank each time, so that a busy one starves nobody.
      const auto size = static_cast<uint64_t>(member_.ranks());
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

std::pmr::list<Operation>::iterator Exchange::first_fresh() {
  auto first = operations_.end();
  while (first != operations_.begin() && std::prev(first)->fresh) (--first)->fresh = false;
  return first;
}

void Exchange::match_early(Operation& receive) {
  if (receive.state != State::posted) return;
  const auto found = std::ranges::find_if(
      early_, [&](const Early& early) { return accepts(receive, early.source, early.envelope); });
  if (found == early_.end()) return;
  match(receive, found->source, found->envelope, found->data.data());
  early_.erase(found);
}

void Exchange::drain(int source) {
  Peer& peer = peers_[source];
  if (std::exchange(peer.drained_in, pass_) == pass_) return;
  for (size_t taken = 0; taken < kRingCells; ++taken) {
    Cell* cell = route_to(source).peek();
    if (cell == nullptr) return;
    if (cell->envelope.kind == Kind::eager || cell->envelope.kind == Kind::offer) {
      take_message(source, *cell);
    } else {
      take_answer(cell->envelope, source);
    }
    route_to(source).pop();
    moved_ = true;
  }
}

void Exchange::take_message(int source, Cell& cell) {
  const Envelope& envelope = cell.envelope;
  const std::byte* data = Route::data_of(cell);
  for (Operation& receive : operations_) {
    if (accepts(receive, source, envelope)) return match(receive, source, envelope, data);
  }
  const size_t bytes = envelope.kind == Kind::eager
                           ? envelope.count * size_of(static_cast<DType>(envelope.dtype))
                           : 0;
  early_.push_back({source, envelope, {data, data + bytes, early_.get_allocator()}});
}

void Exchange::take_answer(const Envelope& answer, int source) {
  const auto send = std::ranges::find_if(operations_, [&](const Operation& operation) {
    return operation.state == State::offered && operation.id == answer.id;
  });
  if (send == operations_.end()) return;
  send->moved = true;
  send->channel = answer.channel;
  send->state = answer.kind == Kind::grant ? State::writing : State::done;
  if (answer.kind == Kind::refusal) {
    send->error = misfit(member_.number(), envelope_of(Kind::offer, *send), source, answer);
  }
}

void Exchange::match(Operation& receive, int source, const Envelope& envelope,
                     const std::byte* data) {
  receive.moved = moved_ = true;
  receive.peer = source;
  receive.id = envelope.id;
  if (int* sender = receive.transfer.sender()) *sender = source;

  const Envelope wanted = envelope_of(Kind::refusal, receive);
  const bool fits = envelope.count == wanted.count && envelope.dtype == wanted.dtype;
  if (!fits) receive.error = misfit(source, envelope, member_.number(), wanted);
  if (envelope.kind == Kind::offer) {
    receive.state = fits ? State::granting : State::refusing;
    return;
  }
  Route& route = route_to(source);
  if (fits) {
    copy({data, bytes_of(receive).size()}, bytes_of(receive).data());
  } else {
    route.complain({envelope, wanted});
  }
  route.note_eager_matched();
  receive.state = State::done;
}

bool Exchange::step(Operation& operation) {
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

bool Exchange::send_envelope(Operation& send) {
  Peer& peer = peers_[send.peer];
  if (peer.blocked_in == pass_) return false;  // it must not overtake an earlier send
  const ConstBytes data = bytes_of(send);
  const bool eager = route_to(send.peer).may_send_eagerly(data.size());
  send.id = ++offers_;
  if (!route_to(send.peer).push(envelope_of(eager ? Kind::eager : Kind::offer, send),
                                eager ? data : ConstBytes())) {
    // The peer may be stuck in the same way, so make room for it.
    peer.blocked_in = pass_;
    drain(send.peer);
    return false;
  }
  send.state = State::offered;
  if (eager) finish_sending(send);
  return true;
}

bool Exchange::answer(Operation& receive) {
  Route& route = route_to(receive.peer);
  if (receive.state == State::refusing) {
    if (!route.push(envelope_of(Kind::refusal, receive), {})) return false;
    receive.state = State::done;
    return true;
  }
  if (lent_.all()) return false;
  for (receive.channel = 0; lent_[receive.channel];) ++receive.channel;
  Channel& channel = member_.segment().channel(member_.rank(), receive.channel);
  channel.slots_written = 0;
  channel.slots_read = 0;
  if (!route.push(envelope_of(Kind::grant, receive), {})) return false;
  lent_.set(receive.channel);
  receive.state = State::reading;
  return true;
}

// Even an empty message fills one slot. After its last, the sender leaves the channel alone.
bool Exchange::write(Operation& send) {
  if (!route_to(send.peer).write_slot(send.channel, send.slots, next_piece(send))) return false;
  ++send.slots;
  if (next_piece(send).empty()) finish_sending(send);
  return true;
}

// A peer may take the data and go, and its receipt be lost. A rank that has left wants nothing
// more, and in a collective neither does a dead one.
bool Exchange::is_delivered(const Operation& send) {
  if (route_to(send.peer).has_delivered(send.mark)) return true;
  const Presence presence = member_.sighting(send.peer).presence;
  return presence == Presence::left ||
         (presence == Presence::dead && send.transfer.tag() == kCollectiveTag);
}

void Exchange::finish_sending(Operation& send) {
  Route& route = route_to(send.peer);
  send.mark = route.mark();
  send.state = route.has_delivered(send.mark) ? State::done : State::sent;
}

bool Exchange::read(Operation& receive) {
  Channel& channel = member_.segment().channel(member_.rank(), receive.channel);
  if (channel.slots_written == receive.slots) return false;
  const Bytes piece = next_piece(receive);
  copy({channel.slots.at(receive.slots % Channel::kSlots).data(), piece.size()}, piece.data());
  channel.slots_read = ++receive.slots;
  route_to(receive.peer).note_slot_read(receive.channel);
  if (next_piece(receive).empty()) {
    lent_.reset(receive.channel);
    receive.state = State::done;
  }
  return true;
}

std::optional<Error> Exchange::take_complaint() {
  for (int peer = 0; member_.seat().complaints != 0 && peer < member_.ranks(); ++peer) {
    if (const auto complaint = route_to(peer).take_complaint()) {
      const Error error = misfit(member_.number(), complaint->first, peer, complaint->second);
      return Error(error.code(), fmt::format("an earlier {}", error.what()),
                   {member_.number(), peer});
    }
  }
  return std::nullopt;
}

}  // namespace unisono::internal
