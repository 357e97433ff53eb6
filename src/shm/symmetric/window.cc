// Put, get and signals between the ranks of one host.
#include "shm/symmetric/window.hpp"

#include <cstring>

#include <fmt/format.h>

#include "p2p/peer_check.hpp"
#include "shm/symmetric/allocate.hpp"

namespace unisono::internal {

std::unique_ptr<Allocation> Window::allocate(size_t count, DType dtype, const Error* refusal) {
  const Team::InCall in_call(team_, Collective::allocate);
  const Steps steps(Collective::allocate, member_.rank(), member_.size(), member_.options().timeout,
                    run_step_);
  return allocate_together(team_, steps, count, dtype, refusal);
}

int Window::require_local(int rank) const {
  if (const std::optional<int> local = member_.local_rank_of(rank)) return *local;
  throw out_of_reach_error(rank);
}

std::byte* Window::locate(const char* call, const char* role, ConstBuffer own, int peer) const {
  member_.throw_if_failed();
  try {
    const int local = require_local(peer);
    return own.count() != 0 ? team_.heap().locate(role, own, member_.local_rank(), local) : nullptr;
  } catch (const Error& error) {
    throw blame(call, member_.rank(), error);
  }
}

uint64_t* Window::signal_at(const char* call, const uint64_t* own, int peer) const {
  return reinterpret_cast<uint64_t*>(locate(call, "signal", {own, 1}, peer));
}

void Window::put(Buffer remote, ConstBuffer local, const Signal* signal, int target,
                 When /*when*/) {
  const char* call = signal != nullptr ? "put_signal" : "put";
  std::byte* to = locate(call, "destination", remote, target);
  uint64_t* place = signal != nullptr ? signal_at(call, signal->word, target) : nullptr;
  // Threads share their mappings, so a target in this process must wait for the put instead.
  const int local_target = require_local(target);
  RankState& theirs = member_.segment().state_of(local_target);
  const bool is_counted = member_.shares_process_with(local_target);
  if (is_counted) ++theirs.puts_under_way;
  const bool has_failed = member_.failed();
  if (!has_failed && to != nullptr) std::memmove(to, local.data(), local.bytes());
  if (!has_failed && signal != nullptr) {
    const std::atomic_ref word(*place);
    signal->op == SignalOp::add ? void(word.fetch_add(signal->value)) : word.store(signal->value);
  }
  if (is_counted) --theirs.puts_under_way;
  if (has_failed) throw member_.failure();
  if (signal != nullptr) theirs.p2p_bell.ring();
}

void Window::get(Buffer local, ConstBuffer remote, int source, When /*when*/) {
  if (const std::byte* from = locate("get", "source", remote, source)) {
    std::memmove(local.data(), from, local.bytes());
  }
  member_.throw_if_failed();  // the source's copy may have moved meanwhile
}

void Window::quiet(When /*when*/) {
  member_.throw_if_failed();
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

uint64_t Window::wait_signal(const SignalWait& wait) {
  const std::atomic_ref word(*signal_at("wait_signal", wait.word, member_.rank()));
  if (wait.source != any_source) signal_at("wait_signal", wait.word, wait.source);
  uint64_t seen = 0;
  const auto holds = [&] { return wait.holds_for(seen = word.load()); };
  const auto name = [&] {
    return fmt::format("wait_signal on {} for {} (it holds {})", name_source(wait.source),
                       wait.value, seen);
  };

  std::optional<PeerCheck> peers;
  const auto check_peers = [&] {
    if (!peers) peers.emplace();
    member_.state().blocked_on_signals = 1;
    PublishedWait& published = member_.activity().for_signal;
    if (published.since == 0)
      published.publish(ticks(), "wait_signal", {&wait.source, 1}, /*blocks=*/true);
    // A rank may signal and then leave, so read the signal again after seeing that the rank has
    // gone.
    if (peers->update(member_) && peers->is_lost(wait.source) && !holds())
      throw member_.loss(name(), member_.awaited_ranks(wait.source));
  };
  bool arrived = false;
  member_.wait(
      member_.state().p2p_bell, wait.when.timeout, [&] { return arrived = holds(); }, check_peers,
      [&] { return member_.absence(name(), member_.awaited_ranks(wait.source)); });
  if (peers) {
    member_.state().blocked_on_signals = 0;
    member_.activity().for_signal.withdraw();
  }
  // A copy that was made private meanwhile may have the signal without its data.
  if ((!arrived && !holds()) || team_.heap().has_been_made_private()) throw member_.failure();
  return seen;
}

}  // namespace unisono::internal
