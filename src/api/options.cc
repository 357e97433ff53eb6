#include "api/options.hpp"

#include <fmt/core.h>

#include "base/deadline.hpp"
#include "base/errors.hpp"
#include "base/text.hpp"

namespace unisono::internal {

std::optional<Error> settle(const Options& given, Options& settled) {
  // A rank with a bad time-out must not keep its user waiting long for the error.
  constexpr Millis kTimeToTell{2000};
  settled = given;
  settled.timeout = kTimeToTell;
  return caught([&] {
    const auto variable = environment_variable("UNISONO_TIMEOUT");
    const bool replaced = variable && given.timeout == Options().timeout;
    const Millis timeout = replaced ? parse_duration("UNISONO_TIMEOUT", *variable) : given.timeout;
    if (timeout <= Millis(0)) {
      throw Error(Code::invalid_argument,
                  fmt::format("{} is {} ms, and must be positive",
                              replaced ? "UNISONO_TIMEOUT" : "Options::timeout", timeout.count()));
    }
    settled.timeout = timeout;
    if (given.algorithm < Algorithm::automatic || given.algorithm > Algorithm::direct) {
      throw Error(Code::invalid_argument, fmt::format("Options::algorithm has the unknown value {}",
                                                      static_cast<int>(given.algorithm)));
    }
  });
}

}  // namespace unisono::internal
