// Posts batches of transfers, drives the Matcher, and checks for lost peers and time-outs.
#include "p2p/mailbox.hpp"

#include <set>

#include <fmt/format.h>

namespace unisono::internal {
namespace {

constexpr size_t kArenaBytes = 4 << 20;  // untouched pages cost nothing

std::string name_transfer(const Roster& roster, const Transfer& transfer) {
  if (transfer.tag() == kCollectiveTag) return roster.current_call();
  return fmt::format("{} {} with tag {}", transfer.is_send() ? "send to" : "recv from",
                     name_source(transfer.peer()), transfer.tag());
}

}  // namespace

Mailbox::Mailbox(Roster& roster, Shared shared)
    : roster_(roster),
      shared_(shared),
      arena_(Fd(), kArenaBytes),
      arena_resource_(arena_.data(), arena_.bytes()),
      pool_({.max_blocks_per_chunk = 1024, .largest_required_pool_block = 4096}, &arena_resource_),
      matcher_(roster.rank(), roster.size(), *this, pool_),
      batches_(&pool_),
      ended_(&pool_) {}

void Mailbox::post(std::span<const Transfer> transfers, Millis timeout, Completion& completion) {
  // An eager send completes without the receiver, so check here that the receiver has not gone.
  for (const Transfer& transfer : transfers) {
    const int peer = transfer.peer();
    if (!transfer.is_send()) continue;
    roster_.check_on(peer);
    if (roster_.presence_of(peer) > Presence::joined) {
      roster_.fail(roster_.loss(name_transfer(roster_, transfer), {&peer, 1}));
    }
  }
  if (shared_.failed != 0) throw roster_.failure();
  {
    const auto held = lock();
    std::pmr::list<Batch> fresh(&pool_);
    fresh.push_back({&completion, timeout, transfers.size(),
                     !transfers.empty() && transfers[0].tag() == kCollectiveTag,
                     std::pmr::list<Operation>(&pool_)});
    Batch& batch = fresh.back();
    batch.position = fresh.begin();
    for (const Transfer& transfer : transfers)
      batch.operations.emplace_back(transfer, batch, batch.has_moved);
    // Nothing below can throw.
    if (!batch.is_collective) {
      shared_.activity.transfers.add(transfers);
      if (const Tracer* tracer = roster_.tracer()) batch.trace = tracer->begin(transfers);
    }
    for (Operation& operation : batch.operations) matcher_.post(operation);
    std::pmr::list<Batch>& list = transfers.empty() ? ended_ : batches_;
    list.splice(list.end(), fresh);
  }
  shared_.bell.ring();
}

std::vector<int> Mailbox::awaited_by(const Completion* completion) {
  const auto held = lock();
  const auto batch = std::ranges::find(batches_, completion, &Batch::completion);
  return batch != batches_.end() ? absence_of(*batch).ranks : std::vector<int>();
}

void Mailbox::cancel_receives(const Error& error, bool only_standing) {
  const auto held = lock();
  for (Batch& batch : batches_) {
    if (only_standing && !batch.is_standing()) continue;
    for (Operation& operation : batch.operations) matcher_.cancel(operation, error);
  }
  end_batches();
}

bool Mailbox::advance() {
  const auto held = lock();
  // Messages that a peer sent before the failure must still be received, so read the failure flag
  // before draining the channels.
  const bool failed = shared_.failed != 0;
  bool moved = false;
  try {
    moved = matcher_.advance();
    while (failed && matcher_.advance()) moved = true;
  } catch (...) {
    roster_.fail(current_error());
  }
  if (failed) {
    moved |= end_batches();
    matcher_.clear();
    for (Batch& batch : batches_) batch.error = roster_.failure();
    ended_.splice(ended_.end(), batches_);
  }
  return end_batches() || moved;
}

bool Mailbox::end_batches() {
  while (Operation* operation = matcher_.take_done()) {
    Batch& batch = *operation->batch;
    if (!batch.error) batch.error = std::move(operation->error);
    if (--batch.unfinished == 0) ended_.splice(ended_.end(), batches_, batch.position);
  }
  if (ended_.empty()) return false;
  for (; !ended_.empty(); ended_.pop_front()) {
    Batch& batch = ended_.front();
    batch.trace.end(batch.error.has_value());
    if (batch.is_published) shared_.activity.for_transfers.withdraw();
    batch.completion->complete(std::move(batch.error));
  }
  peer_check_.note_progress();
  // Relaxed: the flag guards no memory. check_batches() sets it again if a thread is still blocked.
  shared_.blocked.store(0, std::memory_order_relaxed);
  shared_.bell.ring();  // another thread may be waiting for an ended batch
  return true;
}

// Throws if a batch has lost its peer, or is out of time. This visits every pending operation, so
// if there are very many, it runs less often, and takes at most a tenth of the time.
void Mailbox::check_batches() {
  const auto held = lock();
  if (!next_check_.expired()) return;
  const Deadline check(Millis(0));
  if (peer_check_.update(roster_)) check_for_losses();
  for (const Batch& batch : batches_) {
    for (const Operation& operation : batch.operations) {
      if (operation.is_done) continue;
      if (RemoteRanks* remote = roster_.remote()) remote->refresh(operation.peer);
      if (batch.completion->blocks() && !batch.is_collective) shared_.blocked = 1;
    }
  }
  publish_wait();
  constexpr Millis kLongestPause{500};
  next_check_ = Deadline(std::min(10 * check.elapsed(), kLongestPause));
  check_deadlines();
}

// Shows `unisono inspect` the batch that has stalled for longest. One that a thread waits for comes
// first. A standing batch counts only then.
void Mailbox::publish_wait() {
  const auto urgency = [](const Batch& batch) {
    return std::pair(batch.completion->is_awaited(), -batch.stalled_since);
  };
  Batch* oldest = nullptr;
  for (Batch& batch : batches_) {
    batch.is_published = false;
    const bool counts =
        !batch.is_collective && (!batch.is_standing() || batch.completion->is_awaited());
    if (!counts || batch.has_moved || batch.stalled_since == 0)
      batch.stalled_since = counts ? ticks() : 0;
    if (counts && (oldest == nullptr || urgency(batch) > urgency(*oldest))) oldest = &batch;
  }
  PublishedWait& published = shared_.activity.for_transfers;
  if (oldest == nullptr) return published.withdraw();

  std::array<int, PublishedWait::kMostPeers> peers{};
  size_t count = 0;
  std::string_view call;
  for (const Operation& operation : oldest->operations) {
    if (operation.is_done || count == peers.size()) continue;
    if (count == 0) call = name_batch({&operation.transfer, 1});
    if (std::count(peers.begin(), peers.begin() + count, operation.peer) == 0)
      peers.at(count++) = operation.peer;
  }
  published.publish(oldest->stalled_since, call, std::span(peers).first(count),
                    oldest->completion->is_awaited());
  oldest->is_published = true;
}

void Mailbox::check_for_losses() {
  // First receive all that a rank sent before it left or died. Whatever is still missing from that
  // rank will never arrive.
  while (matcher_.advance()) end_batches();
  for (Batch& batch : batches_) {
    for (Operation& operation : batch.operations) {
      const bool is_send = operation.transfer.is_send();
      if (operation.is_done || !(is_send ? peer_check_.cannot_receive(operation.peer)
                                         : peer_check_.is_lost(operation.peer)))
        continue;
      const Error loss = roster_.loss(name_transfer(roster_, operation.transfer),
                                      roster_.awaited_ranks(operation.peer));
      // A standing receive is often left over when its source ends. That is no reason to fail the
      // ranks that are still working: any of them that needs the source will find it gone.
      if (!batch.is_standing() || !matcher_.cancel(operation, loss)) throw Error(loss);
    }
  }
  end_batches();
}

// Other transfers may keep a link busy for ever. So only a backlog that sinks to a new low counts.
void Mailbox::note_remote_motion(Batch& batch, const LastMotion& motion) {
  WaitDeadline& deadline = batch.wait->deadline();
  deadline.restart_from(batch.is_collective ? motion.of_collectives : motion.of_links);
  std::set<int> peers;
  for (const Operation& operation : batch.operations) {
    if (!operation.is_done && operation.peer != any_source) peers.insert(operation.peer);
  }
  uint64_t backlog = 0;
  for (const int peer : peers) backlog += open_channel(peer).backlog();
  if (backlog >= batch.least_backlog) return;
  batch.least_backlog = backlog;
  deadline.restart_from(ticks());
}

void Mailbox::check_deadlines() {
  bool has_warned = false;
  for (Batch& batch : batches_) {
    const bool has_moved = std::exchange(batch.has_moved, false);
    if (batch.is_standing()) continue;
    if (has_moved || !batch.wait) {
      batch.wait.emplace(roster_.rank(), batch.timeout, roster_.options());
      batch.least_backlog = UINT64_MAX;
    }
    if (const RemoteRanks* remote = roster_.remote())
      note_remote_motion(batch, remote->last_motion());
    // One warning stands for all async batches that are stuck at the same time.
    if (has_warned && !batch.completion->blocks()) batch.wait->skip_warning();
    Absence absence;
    const auto late = batch.wait->check_deadline([&] { return absence = absence_of(batch); });
    if (late) throw roster_.loss_if_dead(absence.call, *late);
    has_warned |= batch.wait->has_warned();
  }
}

Absence Mailbox::absence_of(const Batch& batch) {
  std::string call;
  std::set<int> ranks;
  for (const Operation& operation : batch.operations) {
    if (operation.is_done) continue;
    if (call.empty()) call = name_transfer(roster_, operation.transfer);
    for (const int rank : roster_.awaited_ranks(operation.peer)) ranks.insert(rank);
  }
  std::vector<int> stragglers =
      batch.is_collective ? roster_.remote()->find_stragglers() : std::vector<int>();
  if (stragglers.empty()) stragglers.assign(ranks.begin(), ranks.end());
  return roster_.absence(call, stragglers);
}

}  // namespace unisono::internal
