#include "base/patience.hpp"

#include <cstdio>

#include <fmt/format.h>

#include "base/errors.hpp"
#include "base/text.hpp"

namespace unisono::internal {

bool is_interrupted(const Options& options) noexcept {
  try {
    return options.interrupted && options.interrupted();
  } catch (...) {
    return true;
  }
}

Error interruption(int rank) {
  return {Code::aborted, fmt::format("rank {} was interrupted", rank), {rank}};
}

std::optional<Error> Patience::check(FunctionRef<Absence()> describe) {
  const bool expired = deadline_.expired();
  const Millis waited = deadline_.elapsed();
  if (!expired && (warned_ || waited < warn_after_)) return std::nullopt;

  const Absence absence = describe();
  if (absence.ranks.empty() && absence.other.empty())
    return std::nullopt;  // they have just arrived
  const std::string text =
      fmt::format("{}: rank {} waited {} for {}{}{}", absence.call, rank_, format_duration(waited),
                  absence.other.empty() ? name_ranks(absence.ranks) : std::string(absence.other),
                  absence.detail.empty() ? "" : "; ", absence.detail);
  if (expired) {
    return Error(Code::timeout, text + ". If that is only slowness, raise the time-out",
                 absence.ranks);
  }
  warned_ = true;
  std::fputs(fmt::format("unisono: warning: {}. Still waiting\n", text).c_str(), stderr);
  return std::nullopt;
}

}  // namespace unisono::internal
