// The interrupt check, the warning and the time-out of a supervised wait.
#include "core/wait.hpp"

#include <cstdio>

#include <fmt/format.h>

#include "core/backoff.hpp"
#include "core/errors.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"

namespace unisono::internal {

bool is_interrupted(const Options& options) noexcept {
  try {
    return options.interrupted && options.interrupted();
  } catch (...) {
    return true;
  }
}

Error interruption(int rank) {
  if (rank == kNewcomer) return {Code::aborted, "the newcomer was interrupted"};
  return {Code::aborted, fmt::format("rank {} was interrupted", rank), {rank}};
}

void SupervisedWait::until(Doorbell& bell, SpinPolicy* spin, FunctionRef<bool()> ready,
                           FunctionRef<void()> check_peers, Describe describe, Millis longest_nap) {
  const auto before_sleep = [&] {
    check_peers();
    check(describe);
  };
  if (!ready()) await_slowly(bell, spin, ready, before_sleep, longest_nap);
}

void SupervisedWait::poll_until(FunctionRef<bool()> ready, Describe describe) {
  for (Backoff backoff; !ready(); backoff.pause()) check(describe);
}

void SupervisedWait::check(Describe describe) {
  if (is_interrupted(*options_)) throw interruption(rank_);
  if (const std::optional<Error> late = check_deadline(describe)) throw Error(*late);
}

std::optional<Error> SupervisedWait::check_deadline(Describe describe) {
  const bool expired =
      deadline_.has_expired() && !(options_->keep_waiting && options_->keep_waiting());
  const Millis waited = deadline_.waited();
  if (!expired && (warned_ || waited < options_->warn_after)) return std::nullopt;

  const Absence absence = describe();
  if (absence.ranks.empty() && absence.other.empty())
    return std::nullopt;  // the awaited ranks have just arrived
  const std::string text = fmt::format(
      "{}: {} waited {} for {}{}{}", absence.call,
      rank_ == kNewcomer ? "the newcomer" : fmt::format("rank {}", rank_), format_duration(waited),
      absence.other.empty() ? name_ranks(absence.ranks) : std::string(absence.other),
      absence.detail.empty() ? "" : "; ", absence.detail);
  const std::string note = group_note(*options_, rank_, absence.ranks);
  if (expired) {
    return Error(Code::timeout, text + ". If that is only slowness, raise the time-out" + note,
                 absence.ranks);
  }
  warned_ = true;
  std::fputs(fmt::format("unisono: warning: {}. Still waiting{}\n", text, note).c_str(), stderr);
  return std::nullopt;
}

}  // namespace unisono::internal
