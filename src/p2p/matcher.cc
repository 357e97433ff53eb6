// The state machine that takes each send and receive from posted to done.
#include "p2p/matcher.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "core/errors.hpp"
#include "reduce/reduce.hpp"

namespace unisono::internal {
namespace {

using Kind = Envelope::Kind;

Envelope envelope_of(Kind kind, const Operation& operation) {
  Envelope envelope = internal::envelope_of(kind, operation.transfer);
  envelope.fifo = operation.bulk.fifo;
  envelope.id = operation.id;
  return envelope;
}

size_t eager_bytes(const Envelope& envelope) {
  return envelope.kind == Kind::eager ? envelope.count * size_of(static_cast<DType>(envelope.dtype))
                                      : 0;
}

// The oldest entry of `index` with this tag and source, or its end.
template <class Index>
auto oldest_in(Index& index, int tag, int source) {
  const auto found = index.lower_bound({tag, source, 0});
  const bool fits =
      found != index.end() && found->first.tag == tag && found->first.source == source;
  return fits ? found : index.end();
}

Error message_mismatch(int sender, const Envelope& sent, int receiver, const Transfer& receive) {
  const auto contents = [](const Envelope& envelope) {
    return fmt::format("{} of {}", name_elements(envelope.count),
                       to_string(static_cast<DType>(envelope.dtype)));
  };
  return {Code::mismatch,
          fmt::format("send with tag {}: rank {} sent {}, but rank {} expected {}{}", sent.tag,
                      sender, contents(sent), receiver, receive.count() != nullptr ? "up to " : "",
                      contents(internal::envelope_of(Kind::grant, receive))),
          {sender, receiver}};
}

}  // namespace

Channel& Matcher::channel_to(int rank) {
  Channel*& channel = peers_[rank].channel;
  if (channel == nullptr) channel = &group_.open_channel(rank);
  return *channel;
}

void Matcher::add_pending(int peer) {
  if (peer == any_source) return void(++any_source_receives_);
  ++peers_[peer].pending;
  if (!std::exchange(peers_[peer].is_busy, true)) busy_peers_.push_back(peer);
}

void Matcher::note_progress(Operation& operation) { *operation.moved = moved_ = true; }

void Matcher::finish(Operation& operation) {
  note_progress(operation);
  --(operation.peer == any_source ? any_source_receives_ : peers_[operation.peer].pending);
  sends_ -= operation.transfer.is_send() ? 1 : 0;
  operation.is_done = true;
  done_.push(operation);
}

bool Matcher::cancel(Operation& receive, const Error& error) {
  const auto found = posted_.find({receive.transfer.tag(), receive.peer, receive.id});
  if (found == posted_.end() || found->second != &receive) return false;
  posted_.erase(found);
  receive.error = error;
  finish(receive);
  return true;
}

void Matcher::clear() {
  for (const int rank : busy_peers_) {
    Channel* channel = peers_[rank].channel;
    if (channel != nullptr) channel->withdraw();
    peers_[rank] = {.channel = channel};
  }
  busy_peers_.clear();
  any_source_receives_ = sends_ = 0;
  fresh_ = answering_ = streaming_ = done_ = {};
  posted_.clear();
  offered_.clear();
}

bool Matcher::advance() {
  ++pass_;
  moved_ = false;
  while (Operation* operation = fresh_.pop()) admit(*operation);

  // Start at a different rank in each pass, so that a busy sender cannot starve the others.
  for (int step = 0; step < size_ && any_source_receives_ != 0; ++step)
    drain(static_cast<int>((pass_ + step) % size_));
  for (const int rank : busy_peers_) serve(rank);
  std::erase_if(busy_peers_,
                [&](int rank) { return !(peers_[rank].is_busy = peers_[rank].pending != 0); });

  answer_offers();
  OperationQueue streaming = std::exchange(streaming_, {});
  while (Operation* next = streaming.pop()) move_data(*next);
  return moved_;
}

// Unexpected messages are older than any still in the rings, so a new receive looks at them first.
void Matcher::admit(Operation& operation) {
  add_pending(operation.peer);
  if (operation.transfer.is_send()) return peers_[operation.peer].unsent.push(operation);

  const int tag = operation.transfer.tag();
  auto oldest = oldest_in(unexpected_, tag, operation.peer);
  if (operation.peer == any_source) {
    for (auto next = unexpected_.lower_bound({tag, 0, 0});
         next != unexpected_.end() && next->first.tag == tag;
         next = unexpected_.lower_bound({tag, next->first.source + 1, 0})) {
      if (oldest == unexpected_.end() || next->first.age < oldest->first.age) oldest = next;
    }
  }
  if (oldest == unexpected_.end()) {
    posted_.emplace(Key{tag, operation.peer, operation.id = ++last_id_}, &operation);
    return;
  }
  match(operation, oldest->first.source, oldest->second.envelope, oldest->second.data.data());
  unexpected_.erase(oldest);
}

void Matcher::serve(int rank) {
  Peer& peer = peers_[rank];
  while (peer.unsent.front() != nullptr && send_envelope(peer.unsent)) moved_ = true;
  // This also covers a full ring: the peer may be stuck sending to this rank too.
  if (peer.pending != 0) drain(rank);
  while (peer.sent.front() != nullptr && is_delivered(*peer.sent.front())) finish(*peer.sent.pop());
}

void Matcher::drain(int source) {
  Channel& channel = channel_to(source);
  for (size_t taken = 0; taken < kRingCells; ++taken) {
    Cell* cell = channel.peek();
    if (cell == nullptr) return;
    if (cell->envelope.kind != Kind::grant) {
      take_message(source, *cell);
    } else {
      take_answer(cell->envelope, source);
    }
    channel.pop();
    moved_ = true;
  }
}

void Matcher::take_message(int source, Cell& cell) {
  const Envelope& envelope = cell.envelope;
  const std::byte* data = Channel::data_of(cell);
  auto oldest = oldest_in(posted_, envelope.tag, source);
  if (any_source_receives_ != 0) {
    const auto any = oldest_in(posted_, envelope.tag, any_source);
    if (any != posted_.end() && (oldest == posted_.end() || any->first.age < oldest->first.age))
      oldest = any;
  }
  if (oldest != posted_.end()) {
    Operation& receive = *oldest->second;
    posted_.erase(oldest);
    return match(receive, source, envelope, data);
  }
  const size_t bytes = eager_bytes(envelope);
  unexpected_.emplace(Key{envelope.tag, source, ++last_id_},
                      Unexpected{envelope, {data, data + bytes, unexpected_.get_allocator()}});
}

void Matcher::take_answer(const Envelope& answer, int source) {
  const auto offer = offered_.extract(answer.id);
  if (!offer) return;
  Operation& send = *offer.mapped();
  note_progress(send);
  send.bulk = {bytes_of(send.transfer), answer.fifo};
  streaming_.push(send);
  channel_to(source).start_sending(send.bulk);
}

void Matcher::match(Operation& receive, int source, const Envelope& envelope,
                    const std::byte* data) {
  note_progress(receive);
  if (receive.peer == any_source) {
    --any_source_receives_;
    add_pending(receive.peer = source);
  }
  receive.id = envelope.id;
  const std::optional<Bytes> out = accept(receive.transfer, source, envelope);
  if (!out) throw message_mismatch(source, envelope, rank_, receive.transfer);
  receive.bulk = {*out};
  if (envelope.kind == Kind::offer) return answering_.push(receive);
  if (envelope.kind == Kind::stream) {
    receive.bulk = {.data = *out, .fifo = envelope.fifo, .mark = envelope.id};
    return streaming_.push(receive);
  }

  copy({data, out->size()}, out->data());
  channel_to(source).note_eager_matched(eager_bytes(envelope));
  finish(receive);
}

// Sends the envelope of the first send in `unsent`. Returns false if the ring is full.
bool Matcher::send_envelope(OperationQueue& unsent) {
  Operation& send = *unsent.front();
  Channel& channel = channel_to(send.peer);
  const ConstBytes data = bytes_of(send.transfer);
  const bool eager = channel.may_send_eagerly(data.size());
  send.id = ++last_id_;
  send.bulk = {bytes_of(send.transfer)};
  if (!eager && channel.push_stream(envelope_of(Kind::stream, send), send.bulk)) {
    streaming_.push(*unsent.pop());
    return note_progress(send), true;
  }
  if (!channel.push(envelope_of(eager ? Kind::eager : Kind::offer, send),
                    eager ? data : ConstBytes()))
    return false;
  unsent.pop();
  note_progress(send);
  if (eager) {
    send.bulk.mark = channel.mark();
    finish_sending(send);
  } else {
    offered_.emplace(send.id, &send);
  }
  return true;
}

// Grants offers in the order in which they were matched, while FIFOs are free.
void Matcher::answer_offers() {
  while (answering_.front() != nullptr && !granted_.all()) {
    Operation& receive = *answering_.pop();
    Channel& channel = channel_to(receive.peer);
    receive.bulk = {receive.bulk.data};
    while (granted_[receive.bulk.fifo]) ++receive.bulk.fifo;
    channel.start_receiving(receive.bulk);
    // A receive whose ring is full goes to the back, so that it holds up no other sender.
    if (!channel.push(envelope_of(Kind::grant, receive), {})) return answering_.push(receive);
    note_progress(receive);
    granted_.set(receive.bulk.fifo);
    streaming_.push(receive);
  }
}

void Matcher::move_data(Operation& operation) {
  Channel& channel = channel_to(operation.peer);
  const bool is_send = operation.transfer.is_send();
  if (is_send ? channel.send_some(operation.bulk) : channel.receive_some(operation.bulk))
    note_progress(operation);
  if (!operation.bulk.is_done) return streaming_.push(operation);
  if (is_send) return finish_sending(operation);
  if (operation.bulk.fifo < kFifos) granted_.reset(operation.bulk.fifo);
  finish(operation);
}

// A peer may take the data and then leave, and its acknowledgement may be lost.
bool Matcher::is_delivered(const Operation& send) {
  return channel_to(send.peer).has_delivered(send.bulk.mark) ||
         group_.presence_of(send.peer) == Presence::left;
}

void Matcher::finish_sending(Operation& send) {
  channel_to(send.peer).has_delivered(send.bulk.mark) ? finish(send)
                                                      : peers_[send.peer].sent.push(send);
}

}  // namespace unisono::internal
