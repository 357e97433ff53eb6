#pragma once

#include <chrono>
#include <functional>
#include <string_view>

#include <unisono/export.h>

namespace unisono {

/// How a collective moves its data. All give the same bits. See docs/internals.md.
enum class Algorithm { automatic, inlined, one_shot, two_shot, direct };

/// "auto", "inline", "one-shot", "two-shot" or "direct".
UNISONO_API std::string_view to_string(Algorithm algorithm) noexcept;

/// One rank's settings. Ranks need not agree on them.
struct Options {
  /// How long to wait for a late rank, in set-up and in each call. While it has this default,
  /// UNISONO_TIMEOUT replaces it.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);

  /// A wait this long prints one warning on stderr.
  std::chrono::milliseconds warn_after = std::chrono::seconds(30);

  /// Used for every call that it can run. For tests and measurements.
  Algorithm algorithm = Algorithm::automatic;

  /// Polled by each thread that sleeps in the library, many times a second. Returning true, or
  /// throwing, ends the wait as Communicator::abort() would. It must be thread-safe.
  std::function<bool()> interrupted = nullptr;
};

}  // namespace unisono
