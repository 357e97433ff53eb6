// When a wait for other ranks warns, and when it gives up.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <unisono/error.hpp>
#include <unisono/options.hpp>

#include "core/deadline.hpp"
#include "core/function_ref.hpp"

namespace unisono::internal {

// Who a wait is for. Built only when there is something to say.
struct Absence {
  std::string call;
  std::vector<int> ranks;
  std::string detail = {};
  std::string_view other = {};  // what is awaited, if not ranks
};

// Polls Options::interrupted.
bool is_interrupted(const Options& options) noexcept;

// The `aborted` error of a rank whose Options::interrupted said so.
Error interruption(int rank);

// One wait of one rank. Its clock starts at construction.
class Patience {
 public:
  Patience(int rank, Millis timeout, Millis warn_after)
      : deadline_(timeout), warn_after_(warn_after), rank_(rank) {}

  const Deadline& deadline() const { return deadline_; }

  // Prints the one warning when it is due, and returns `timeout` once time is up.
  std::optional<Error> check(FunctionRef<Absence()> describe);

 private:
  Deadline deadline_;
  Millis warn_after_;
  int rank_;
  bool warned_ = false;
};

}  // namespace unisono::internal
