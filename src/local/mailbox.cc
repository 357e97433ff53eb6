#include "local/mailbox.hpp"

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
      exchange_(member, pool_),
      batches_(&pool_) {}

// A waiting thread takes the lock over and over. One that slept for it would seldom find it free.
std::unique_lock<std::mutex> Mailbox::lock() {
  constexpr int kTries = 256;
  for (int tries = 0; tries < kTries; ++tries) {
    if (std::unique_lock held(mutex_, std::try_to_lock); held) return held;
    cpu_pause();
  }
  return std::unique_lock(mutex_);
}

void Mailbox::post(std::span<const Transfer> transfers, Millis timeout, Completion& completion) {
  // An eager send would not notice by itself that nobody is there.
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
    exchange_.operations().splice(exchange_.operations().end(), operations);
    batches_.splice(batches_.end(), batch);
  }
  member_.seat().mail_bell.ring();
}

void Mailbox::progress(FunctionRef<bool()> done) {
  // Steady traffic keeps `await` from patrolling, but another batch may be stuck all the while.
  constexpr unsigned kWakesPerLook = 32;
  constexpr Millis kPatrolEvery{10};
  std::optional<Deadline> next_patrol;
  for (unsigned wakes = 1; !done(); ++wakes) {
    member_.wait(member_.seat().mail_bell, [&] { return done() || advance(); }, [&] { patrol(); });
    if (wakes % kWakesPerLook != 0 || (next_patrol && !next_patrol->expired())) continue;
    if (next_patrol) patrol();
    next_patrol.emplace(kPatrolEvery);
  }
}

void Mailbox::find_and_throw_complaint() {
  const auto held = lock();
  if (auto error = exchange_.take_complaint()) throw Error(*error);
}

bool Mailbox::advance() {
  const auto held = lock();
  // What a peer sent before the failure still counts, so look for the failure first.
  const bool failed = member_.failed();
  bool moved = false;
  try {
    moved = exchange_.advance();
    while (failed && exchange_.advance()) moved = true;
  } catch (...) {
    member_.fail(current_error());
  }
  if (failed) {
    for (Operation& operation : exchange_.operations()) {
      if (std::exchange(operation.state, Operation::State::done) == Operation::State::done)
        continue;
      operation.batch->error = member_.failure();
    }
  }
  return end_batches() || moved;
}

bool Mailbox::end_batches() {
  exchange_.operations().remove_if([](Operation& operation) {
    Batch& batch = *operation.batch;
    if (std::exchange(operation.moved, false)) batch.patience.reset();
    if (operation.state != Operation::State::done) return false;
    if (!batch.error) batch.error = std::move(operation.error);
    --batch.unfinished;
    return true;
  });
  const size_t ended = batches_.remove_if([&](Batch& batch) {
    if (batch.unfinished != 0) return false;
    batch.completion->complete(batch.error || batch.is_collective ? std::move(batch.error)
                                                                  : exchange_.take_complaint());
    return true;
  });
  if (ended == 0) return false;
  outlook_.take_heart();
  // Relaxed: it guards no memory. The next patrol sets it again if need be.
  member_.seat().blocked_on_mail.store(0, std::memory_order_relaxed);
  member_.seat().mail_bell.ring();  // another of our threads may be waiting for that batch
  return true;
}

void Mailbox::patrol() {
  member_.poll_interrupt();
  const auto trouble = caught([&] {
    member_.sweep_in_turn();
    const auto held = lock();
    // Whatever those ranks left for us is taken first. What is still missing then never comes.
    if (outlook_.look(member_)) {
      while (exchange_.advance()) end_batches();
      if (auto loss = find_loss()) throw Error(*loss);
    }
    if (Outside* outside = member_.outside()) {
      for (const Operation& operation : exchange_.operations()) outside->ask_after(operation.peer);
    }
    for (const Operation& operation : exchange_.operations()) {
      if (operation.batch->completion->blocks() && !operation.batch->is_collective)
        member_.note_block(member_.seat().blocked_on_mail, operation.peer);
    }
    for (Batch& batch : batches_) {
      if (!batch.patience) {
        batch.patience.emplace(member_.number(), batch.timeout, member_.options().warn_after);
      }
      Absence absence;
      const auto late = batch.patience->check([&] { return absence = absence_of(batch); });
      if (late) throw member_.loss_if_dead(absence.call, *late);
    }
  });
  if (trouble) member_.fail(*trouble);
}

std::optional<Error> Mailbox::find_loss() {
  for (const Operation& operation : exchange_.operations()) {
    if (outlook_.is_hopeless(operation.peer)) {
      return member_.loss(name_transfer(member_, operation.transfer),
                          member_.ranks_behind(operation.peer));
    }
  }
  return std::nullopt;
}

Absence Mailbox::absence_of(const Batch& batch) {
  std::string call;
  std::set<int> ranks;
  for (const Operation& operation : exchange_.operations()) {
    if (operation.batch != &batch) continue;
    if (call.empty()) call = name_transfer(member_, operation.transfer);
    for (const int rank : member_.ranks_behind(operation.peer)) ranks.insert(rank);
  }
  std::vector<int> culprits =
      batch.is_collective ? member_.outside()->call_roll() : std::vector<int>();
  if (culprits.empty()) culprits.assign(ranks.begin(), ranks.end());
  return member_.absence(call, culprits);
}

}  // namespace unisono::internal
