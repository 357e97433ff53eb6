// Posts batches of transfers, drives the Matcher, and checks for lost peers and time-outs.
#include "shm/mailbox.hpp"

#include <set>

#include <fmt/format.h>

namespace unisono::internal {
namespace {

constexpr size_t kArenaBytes = 4 << 20;  // untouched pages cost nothing

std::string name_transfer(const Member& member, const Transfer& transfer) {
  if (transfer.tag() == kCollectiveTag) return member.current_call();
  return fmt::format("{} {} with tag {}", transfer.is_send() ? "send to" : "recv from",
                     name_source(transfer.peer()), transfer.tag());
}

}  // namespace

Mailbox::Mailbox(Member& member)
    : member_(member),
      arena_(Fd(), kArenaBytes),
      arena_resource_(arena_.data(), arena_.bytes()),
      pool_({.max_blocks_per_chunk = 32, .largest_required_pool_block = 4096}, &arena_resource_),
      matcher_(member.rank(), member.size(), *this,
               std::span<Fifo, kFifos>(&member.segment().fifo(member.local_rank(), 0), kFifos),
               pool_),
      batches_(&pool_) {
  rings_.reserve(member.local_size());
  for (int peer = 0; peer < member.local_size(); ++peer)
    rings_.emplace_back(member.segment(), member.local_rank(), peer);
}

Channel& Mailbox::open_channel(int rank) {
  if (const std::optional<int> local = member_.local_rank_of(rank)) return rings_[*local];
  return member_.remote()->channel_to(rank);
}

// Spins before it blocks. A thread in progress() retakes the lock constantly, so a thread that
// slept on the lock would seldom wake to find it free.
std::unique_lock<std::mutex> Mailbox::lock() {
  constexpr int kTries = 256;
  for (int tries = 0; tries < kTries; ++tries) {
    if (std::unique_lock held(mutex_, std::try_to_lock); held) return held;
    cpu_pause();
  }
  return std::unique_lock(mutex_);
}

void Mailbox::post(std::span<const Transfer> transfers, Millis timeout, Completion& completion) {
  // An eager send completes without the receiver, so check here that the receiver has not gone.
  for (const Transfer& transfer : transfers) {
    const int peer = transfer.peer();
    if (!transfer.is_send()) continue;
    member_.check_on(peer);
    if (member_.is_gone(peer)) {
      member_.fail(member_.loss(name_transfer(member_, transfer), {&peer, 1}));
    }
  }
  member_.throw_if_failed();
  {
    const auto held = lock();
    std::pmr::list<Batch> batch(&pool_);
    batch.push_back({&completion, timeout, transfers.size(),
                     !transfers.empty() && transfers[0].tag() == kCollectiveTag});
    std::pmr::list<Operation> operations(&pool_);
    for (const Transfer& transfer : transfers) operations.emplace_back(transfer, batch.back());
    matcher_.operations().splice(matcher_.operations().end(), operations);
    batches_.splice(batches_.end(), batch);
  }
  member_.state().p2p_bell.ring();
}

void Mailbox::progress(FunctionRef<bool()> done) {
  // The wait checks peers and deadlines only before it sleeps, and steady traffic keeps it awake.
  // Another batch may be stuck all that time, so this loop also checks periodically.
  constexpr unsigned kWakesPerClockRead = 32;
  constexpr Millis kCheckEvery{10};
  std::optional<Deadline> next_check;
  for (unsigned wakes = 1; !done(); ++wakes) {
    // Each batch has its own deadline, so the wait as a whole has none.
    member_.wait(
        member_.state().p2p_bell, Millis::max(), [&] { return done() || advance(); },
        [&] { check_batches(); }, [] { return Absence(); });
    if (wakes % kWakesPerClockRead != 0 || (next_check && !next_check->expired())) continue;
    if (next_check) member_.supervise_now([&] { check_batches(); });
    next_check.emplace(kCheckEvery);
  }
}

void Mailbox::find_and_throw_mismatch() {
  const auto held = lock();
  if (auto error = matcher_.take_mismatch()) throw Error(*error);
}

bool Mailbox::advance() {
  const auto held = lock();
  // Messages that a peer sent before the failure must still be received, so read the failure flag
  // before draining the channels.
  const bool failed = member_.failed();
  bool moved = false;
  try {
    moved = matcher_.advance();
    while (failed && matcher_.advance()) moved = true;
  } catch (...) {
    member_.fail(current_error());
  }
  if (failed) {
    for (Operation& operation : matcher_.operations()) {
      if (std::exchange(operation.state, Operation::State::done) == Operation::State::done)
        continue;
      operation.batch->error = member_.failure();
    }
  }
  return end_batches() || moved;
}

bool Mailbox::end_batches() {
  matcher_.operations().remove_if([](Operation& operation) {
    Batch& batch = *operation.batch;
    if (std::exchange(operation.moved, false)) batch.wait.reset();
    if (operation.state != Operation::State::done) return false;
    if (!batch.error) batch.error = std::move(operation.error);
    --batch.unfinished;
    return true;
  });
  const size_t ended = batches_.remove_if([&](Batch& batch) {
    if (batch.unfinished != 0) return false;
    batch.completion->complete(batch.error || batch.is_collective ? std::move(batch.error)
                                                                  : matcher_.take_mismatch());
    return true;
  });
  if (ended == 0) return false;
  peer_check_.note_progress();
  // Relaxed: the flag guards no memory. check_batches() sets it again if a thread is still blocked.
  member_.state().blocked_on_transfers.store(0, std::memory_order_relaxed);
  member_.state().p2p_bell.ring();  // another thread may be waiting for an ended batch
  return true;
}

// Throws if a batch has lost its peer, or is out of time.
void Mailbox::check_batches() {
  const auto held = lock();
  // First receive all that a rank sent before it left or died. Whatever is still missing from that
  // rank will never arrive.
  if (peer_check_.update(member_)) {
    while (matcher_.advance()) end_batches();
    if (auto loss = find_loss()) throw Error(*loss);
  }
  for (const Operation& operation : matcher_.operations()) {
    if (RemoteRanks* remote = member_.remote()) remote->refresh(operation.peer);
    if (operation.batch->completion->blocks() && !operation.batch->is_collective)
      member_.note_block(member_.state().blocked_on_transfers, operation.peer);
  }
  for (Batch& batch : batches_) {
    if (!batch.wait) batch.wait.emplace(member_.rank(), batch.timeout, member_.options());
    Absence absence;
    const auto late = batch.wait->check_deadline([&] { return absence = absence_of(batch); });
    if (late) throw member_.loss_if_dead(absence.call, *late);
  }
}

std::optional<Error> Mailbox::find_loss() {
  for (const Operation& operation : matcher_.operations()) {
    if (peer_check_.is_lost(operation.peer)) {
      return member_.loss(name_transfer(member_, operation.transfer),
                          member_.awaited_ranks(operation.peer));
    }
  }
  return std::nullopt;
}

Absence Mailbox::absence_of(const Batch& batch) {
  std::string call;
  std::set<int> ranks;
  for (const Operation& operation : matcher_.operations()) {
    if (operation.batch != &batch) continue;
    if (call.empty()) call = name_transfer(member_, operation.transfer);
    for (const int rank : member_.awaited_ranks(operation.peer)) ranks.insert(rank);
  }
  std::vector<int> stragglers =
      batch.is_collective ? member_.remote()->find_stragglers() : std::vector<int>();
  if (stragglers.empty()) stragglers.assign(ranks.begin(), ranks.end());
  return member_.absence(call, stragglers);
}

}  // namespace unisono::internal
