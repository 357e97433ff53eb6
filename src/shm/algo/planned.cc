// The inline all-reduce of a Plan. For so little data, the instructions around the meeting take as
// long as the meeting itself.
#include <cstring>

#include "reduce/float_mode.hpp"
#include "reduce/pass.hpp"
#include "shm/algo/algorithms.hpp"

namespace unisono::internal {
namespace {

// Copies 1 to 2 * kWidth bytes without a call, as two moves that may overlap.
template <size_t kWidth = sizeof(Flag::payload) / 2>
[[gnu::always_inline]] inline void copy_few(const std::byte* from, std::byte* to, size_t bytes) {
  if constexpr (kWidth > 1) {
    if (bytes < kWidth) return copy_few<kWidth / 2>(from, to, bytes);
  }
  std::memcpy(to, from, kWidth);
  std::memcpy(to + bytes - kWidth, from + bytes - kWidth, kWidth);
}

// A peer has proposed another algorithm.
[[gnu::noinline]] void fall_back_from_plan(Team& team, Plan& plan, const void* in, void* out) {
  std::ignore = run_two_shot(team, plan.with_buffers(in, out));
}

}  // namespace

bool prepare_plan(const Team& team, Plan& plan) {
  const Call& call = plan.call;
  if (call.collective != Collective::all_reduce || call.count == 0 ||
      choose_algorithm(team, call) != Algorithm::inlined ||
      (team.member().options().algorithm != Algorithm::automatic &&
       team.member().options().algorithm != Algorithm::inlined))
    return false;
  plan.signature = std::bit_cast<uint64_t>(Signature::of(call, Algorithm::inlined));
  plan.kernel = std::cmp_less_equal(team.size(), Pass::kMaxInputs)
                    ? find_kernel(call.dtype, call.dtype, call.op)
                    : nullptr;
  plan.divisor = call.op == Op::avg ? team.size() : 1;
  return true;
}

void run_planned(Team& team, Plan& plan, const void* in, void* out) {
  const Call& call = plan.call;
  const size_t bytes = call.in.block_bytes;
  team.member().throw_if_failed();
  team.set_last_algorithm(Algorithm::inlined);
  try {
    const Round round = team.next_round();
    copy_few(static_cast<const std::byte*>(in), round.flag(team.rank()).payload.data(), bytes);
    if (!team.meet_first(round, call, std::bit_cast<Signature>(plan.signature), bytes))
        [[unlikely]] {
      return fall_back_from_plan(team, plan, in, out);
    }
    const auto sources = team.sources();
    for (int rank = 0; rank < team.size(); ++rank) sources[rank] = round.flag(rank).payload.data();
    sources[team.rank()] = static_cast<const std::byte*>(in);
    const Destination to{static_cast<std::byte*>(out)};
    if (plan.kernel != nullptr) {
      const DefaultFloatMode mode;
      plan.kernel({sources, {&to, 1}, call.count, plan.divisor});
    } else {
      reduce(call.dtype, call.op, sources, {&to, 1}, call.count);
    }
    team.prepare_next_round(0);
  } catch (...) {
    end_failed_call(team);
  }
}

}  // namespace unisono::internal
