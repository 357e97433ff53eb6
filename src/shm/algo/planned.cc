// The inline algorithm for a Plan. For so little data, the instructions around the meeting take as
// long as the meeting itself.
#include <cstring>

#include "reduce/float_mode.hpp"
#include "reduce/pass.hpp"
#include "shm/algo/algorithms.hpp"

namespace unisono::internal {
namespace {

// Copies 1 to 2 * kWidth bytes without a call, as two moves that may overlap. `to` may be `from`.
template <size_t kWidth = sizeof(Flag::payload) / 2>
[[gnu::always_inline]] inline void copy_few(const std::byte* from, std::byte* to, size_t bytes) {
  if constexpr (kWidth > 1) {
    if (bytes < kWidth) return copy_few<kWidth / 2>(from, to, bytes);
  }
  std::memmove(to, from, kWidth);
  std::memmove(to + bytes - kWidth, from + bytes - kWidth, kWidth);
}

// A peer has proposed another algorithm.
[[gnu::noinline]] void fall_back_from_plan(Team& team, Plan& plan, const void* in, void* out) {
  run_call(team, plan.with_buffers(in, out), /*failures=*/1);
}

// With one block for each rank, the payload has a slot for each reader, as in InFlags.
template <bool kReduces, bool kPerRank>
[[gnu::always_inline]] inline void run_as(Team& team, Plan& plan, const std::byte* in,
                                          std::byte* out) {
  const Call& call = plan.call;
  const size_t bytes = plan.block_bytes;
  const int me = team.rank();
  const size_t slot = kPerRank ? plan.slot_bytes : 0;
  const size_t stride = kPerRank ? bytes : 0;
  const Round round = team.next_round();
  for (int reader = 0; plan.in_bytes != 0 && reader < (kPerRank ? team.size() : 1); ++reader)
    copy_few(in + (reader * stride), round.flag(me).payload.data() + (reader * slot), bytes);
  if (!team.meet_first(round, call, std::bit_cast<Signature>(plan.signature), bytes)) [[unlikely]] {
    return fall_back_from_plan(team, plan, in, out);
  }

  const auto from = [&](int rank) {
    return rank == me ? in + (me * stride) : round.flag(rank).payload.data() + (me * slot);
  };
  if (plan.out_bytes == 0) return;
  if (kReduces) {
    const auto sources = team.sources();
    for (int rank = 0; rank < team.size(); ++rank) sources[rank] = from(rank);
    const Destination to{out};
    if (plan.kernel == nullptr) return reduce(call.dtype, call.op, sources, {&to, 1}, call.count);
    const DefaultFloatMode mode;
    plan.kernel({sources, {&to, 1}, call.count, plan.divisor});
  } else if (call.source) {
    copy_few(from(*call.source), out, bytes);
  } else {
    for (int rank = 0; rank < team.size(); ++rank)
      copy_few(from(rank), out + (rank * bytes), bytes);
  }
}

template <bool kReduces, bool kPerRank>
void run_planned(Plan& plan, const void* in, void* out) {
  Team& team = *static_cast<Team*>(plan.runner);
  const Team::InCall in_call(team, plan.call.collective);
  team.member().activity().collective_bytes.add(std::max(plan.in_bytes, plan.out_bytes));
  team.member().throw_if_failed();
  team.set_last_algorithm(Algorithm::inlined);
  try {
    run_as<kReduces, kPerRank>(team, plan, static_cast<const std::byte*>(in),
                               static_cast<std::byte*>(out));
    team.prepare_next_round(0);
  } catch (...) {
    end_failed_call(team);
  }
}

}  // namespace

bool prepare_plan(Team& team, Plan& plan) {
  const Call& call = plan.call;
  const Shape& shape = call.shape();
  const Algorithm preferred = team.member().options().algorithm;
  if (call.count == 0 || choose_algorithm(team, call) != Algorithm::inlined ||
      (preferred != Algorithm::automatic && preferred != Algorithm::inlined))
    return false;
  plan.runner = &team;
  plan.run = shape.reduces ? shape.in.per_rank ? run_planned<true, true> : run_planned<true, false>
             : shape.in.per_rank ? run_planned<false, true>
                                 : run_planned<false, false>;
  plan.signature = std::bit_cast<uint64_t>(Signature::of(call, Algorithm::inlined));
  plan.block_bytes = call.block_bytes();
  plan.slot_bytes = sizeof(Flag::payload) / team.size();
  plan.kernel = shape.reduces && std::cmp_less_equal(team.size(), Pass::kMaxInputs)
                    ? find_kernel(call.dtype, call.dtype, call.op)
                    : nullptr;
  plan.divisor = call.op == Op::avg ? team.size() : 1;
  return true;
}

}  // namespace unisono::internal
