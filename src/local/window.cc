#include "local/window.hpp"

#include <cstring>

#include <fmt/format.h>

#include "local/allocate.hpp"
#include "local/outlook.hpp"

namespace unisono::internal {

std::unique_ptr<Allocation> Window::allocate(size_t count, DType dtype, const Error* refusal) {
  const Team::InCall in_call(team_, Collective::allocate);
  return allocate_together(team_, count, dtype, refusal);
}

Error out_of_reach(int rank) {
  return {
      Code::unsupported,
      fmt::format("rank {} is on another host, and symmetric memory reaches only this one", rank)};
}

int Window::seat_within_reach(int rank) const {
  if (const std::optional<int> seat = member_.seat_of(rank)) return *seat;
  throw out_of_reach(rank);
}

std::byte* Window::locate(const char* call, const char* role, ConstBuffer own, int peer) const {
  member_.throw_if_failed();
  try {
    const int seat = seat_within_reach(peer);
    return own.count() != 0 ? team_.heap().locate(role, own, member_.rank(), seat) : nullptr;
  } catch (const Error& error) {
    throw blame(call, member_.number(), error);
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
  if (to != nullptr) std::memmove(to, local.data(), local.bytes());
  if (signal == nullptr) return;
  const std::atomic_ref word(*place);
  if (signal->op == SignalOp::add) {
    word.fetch_add(signal->value);
  } else {
    word.store(signal->value);
  }
  member_.segment().seat(seat_within_reach(target)).mail_bell.ring();
}

void Window::get(Buffer local, ConstBuffer remote, int source, When /*when*/) {
  if (const std::byte* from = locate("get", "source", remote, source)) {
    std::memmove(local.data(), from, local.bytes());
  }
}

void Window::quiet(When /*when*/) {
  member_.throw_if_failed();
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

uint64_t Window::wait_signal(const SignalWait& wait) {
  const std::atomic_ref word(*signal_at("wait_signal", wait.word, member_.number()));
  if (wait.source != any_source) signal_at("wait_signal", wait.word, wait.source);
  uint64_t seen = 0;
  const auto holds = [&] { return wait.holds_for(seen = word.load()); };
  const auto name = [&] {
    return fmt::format("wait_signal on {} for {} (it holds {})", name_source(wait.source),
                       wait.value, seen);
  };

  std::optional<Patience> patience;
  std::optional<Outlook> outlook;
  const auto patrol = [&] {
    if (!patience)
      patience.emplace(member_.number(), wait.when.timeout, member_.options().warn_after);
    member_.note_block(member_.seat().blocked_on_signals, wait.source);
    member_.poll_interrupt();
    member_.sweep_in_turn();
    // A rank may signal and then leave, so the signal is read after its absence.
    if (!outlook) outlook.emplace();
    if (outlook->look(member_) && outlook->is_hopeless(wait.source) && !holds()) {
      return member_.fail(member_.loss(name(), member_.ranks_behind(wait.source)));
    }
    const auto late =
        patience->check([&] { return member_.absence(name(), member_.ranks_behind(wait.source)); });
    if (late) member_.fail(member_.loss_if_dead(name(), *late));
  };
  bool arrived = false;
  const auto ready = [&] {
    arrived = holds();
    return arrived || member_.failed();
  };
  await(member_.seat().mail_bell, member_.spin(), ready, patrol);
  if (patience) member_.seat().blocked_on_signals = 0;
  if (!arrived && !holds()) throw member_.failure();
  return seen;
}

}  // namespace unisono::internal
