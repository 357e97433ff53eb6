#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <unisono/export.h>

namespace unisono::inline abi3 {

/// What went wrong. docs/failures.md says which codes leave a communicator usable.
enum class Code {
  invalid_argument,
  unsupported,
  mismatch,
  timeout,
  peer_lost,
  aborted,
  out_of_memory,
  system
};

UNISONO_API std::string_view to_string(Code code) noexcept;

/// What the library throws. Immutable, so any thread may read it.
class UNISONO_API Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message, std::vector<int> ranks = {});

  Code code() const noexcept { return code_; }

  /// The ranks at fault, ascending. Empty when the error concerns no rank.
  std::span<const int> ranks() const noexcept {
    return ranks_ ? std::span<const int>(*ranks_) : std::span<const int>();
  }

 private:
  Code code_;
  std::shared_ptr<const std::vector<int>> ranks_;  // shared, so that copying cannot throw
};

}  // namespace unisono::inline abi3
