// The short cut of a transfer through a ring, and the wait for all other transfers.
#include "shm/ring_mailbox.hpp"

namespace unisono::internal {

RingMailbox::RingMailbox(Member& member)
    : Mailbox(member, {member.segment().header().first_to_fail, member.state().blocked_on_transfers,
                       member.state().p2p_bell, member.activity()}),
      member_(member) {
  rings_.reserve(member.local_size());
  for (int peer = 0; peer < member.local_size(); ++peer)
    rings_.emplace_back(member.segment(), member.local_rank(), peer);
}

Channel& RingMailbox::open_channel(int rank) {
  if (const std::optional<int> local = member_.local_rank_of(rank)) return rings_[*local];
  return member_.remote()->channel_to(rank);
}

bool RingMailbox::send_at_once(const Transfer& send, RingChannel& ring) {
  member_.check_on(send.peer());
  if (member_.presence_of(send.peer()) != Presence::joined) return false;
  BulkTransfer bulk{bytes_of(send)};
  if (ring.may_send_eagerly(bulk.data.size()))
    return ring.push(envelope_of(Envelope::Kind::eager, send), bulk.data);
  if (!ring.push_stream(envelope_of(Envelope::Kind::stream, send), bulk)) return false;
  while (!bulk.is_done) ring.send_some(bulk);
  return true;
}

bool RingMailbox::receive_at_once(const Transfer& receive, RingChannel& ring) {
  Cell* cell = nullptr;
  if (has_unexpected() || !member_.spin_briefly([&] { return (cell = ring.peek()) != nullptr; }))
    return false;
  const Envelope& sent = cell->envelope;
  if (sent.kind > Envelope::Kind::stream || sent.tag != receive.tag()) return false;
  const std::optional<Bytes> out = accept(receive, receive.peer(), sent);
  if (!out) return false;
  BulkTransfer bulk{.data = *out, .fifo = sent.fifo, .mark = sent.id};
  if (sent.kind == Envelope::Kind::eager) {
    copy({Channel::data_of(*cell), bulk.data.size()}, bulk.data.data());
    ring.note_eager_matched(bulk.data.size());
  }
  while (sent.kind == Envelope::Kind::stream && !bulk.is_done) {
    if (!member_.spin_briefly([&] { return ring.receive_some(bulk); })) return false;
  }
  ring.pop();
  return true;
}

bool RingMailbox::complete_at_once(const Transfer& transfer) {
  const int peer = transfer.peer();
  if (peer == any_source || transfer.buffer().bytes() > member_.segment().fifo_bytes() ||
      member_.failed())
    return false;
  const auto held = lock();
  // A send may overtake receives, as in a halo exchange.
  if ((transfer.is_send() ? has_sends() : has_batches()) || member_.tracer() != nullptr)
    return false;
  RingChannel& ring = rings_[peer];
  const bool is_done =
      transfer.is_send() ? send_at_once(transfer, ring) : receive_at_once(transfer, ring);
  if (is_done) member_.activity().transfers.add({&transfer, 1});
  return is_done;
}

void RingMailbox::progress(FunctionRef<bool()> done, FunctionRef<void()> before_sleep) {
  // The wait checks peers and deadlines only before it sleeps, and steady traffic keeps it awake.
  // Another batch may be stuck all that time, so this loop also checks periodically.
  constexpr unsigned kWakesPerClockRead = 32;
  constexpr Millis kCheckEvery{10};
  const auto check = [&] {
    check_batches();
    before_sleep();
  };
  std::optional<Deadline> next_check;
  for (unsigned wakes = 1; !done(); ++wakes) {
    // Each batch has its own deadline, so the wait as a whole has none.
    member_.wait(
        member_.state().p2p_bell, Millis::max(), [&] { return done() || advance(); }, check,
        [] { return Absence(); });
    if (wakes % kWakesPerClockRead != 0 || (next_check && !next_check->expired())) continue;
    if (next_check) member_.supervise_now(check);
    next_check.emplace(kCheckEvery);
  }
}

}  // namespace unisono::internal
