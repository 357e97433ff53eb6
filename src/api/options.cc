// The rules that Options must satisfy, and UNISONO_TIMEOUT.
#include "api/options.hpp"

#include "api/registry.hpp"
#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono::internal {

void check_device(int device) {
  if (device < current_device) reject("the device is {}, and must not be negative", device);
}

std::optional<Error> resolve_options(const Options& given, Options& resolved) {
  // Stands in for an invalid time-out. It is short, so that the user does not wait long for the
  // error.
  constexpr Millis kFallbackTimeout{2000};
  resolved = given;
  resolved.timeout = kFallbackTimeout;
  return caught([&] {
    const auto variable = environment_variable("UNISONO_TIMEOUT");
    const bool replaced = variable && given.timeout == Options().timeout;
    const Millis timeout = replaced ? parse_duration("UNISONO_TIMEOUT", *variable) : given.timeout;
    if (timeout <= Millis(0)) {
      reject("{} is {} ms, and must be positive", replaced ? "UNISONO_TIMEOUT" : "Options::timeout",
             timeout.count());
    }
    resolved.timeout = timeout;
    if (given.algorithm < Algorithm::automatic || given.algorithm > Algorithm::inlined_two_shot) {
      reject("Options::algorithm has the unknown value {}", static_cast<int>(given.algorithm));
    }
    if (!given.blocking_creation && !given.async_execution) {
      reject("Options::blocking_creation is false, which needs Options::async_execution");
    }
    if (given.reproducible && (given.multimem || given.algorithm == Algorithm::multimem)) {
      reject("multimem changes the bits, which Options::reproducible forbids");
    }
    if (given.max_channels < 0) {
      reject("Options::max_channels is {}, and must not be negative", given.max_channels);
    }
    check_device(given.device);
    if (!given.backend.empty()) find_backend(registry(), given.backend);
  });
}

Attempt start_attempt(int rank, int size, const Options& options) {
  Options resolved;
  std::optional<Error> refusal = resolve_options(options, resolved);
  return {rank, size, std::move(resolved), std::move(refusal)};
}

}  // namespace unisono::internal
