// Building errors, and carrying them between processes.
#pragma once

#include <array>
#include <cerrno>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <fmt/format.h>

#include <unisono/error.hpp>

#include "core/limits.hpp"

namespace unisono::internal {

// The Error for a failed system call: `out_of_memory` or `system`, with the text "<action>: <what
// errno says>".
Error os_error(std::string_view action, int number = errno);

// Throws `invalid_argument`.
template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void reject(fmt::format_string<Args...> format,
                                                   Args&&... args) {
  throw Error(Code::invalid_argument, fmt::format(format, std::forward<Args>(args)...));
}

// The exception being handled, as an Error.
Error current_error();

// Runs `body`, and returns its exception as an Error, if it threw one.
template <class Body>
std::optional<Error> caught(Body&& body) {
  try {
    std::forward<Body>(body)();
    return std::nullopt;
  } catch (...) {
    return current_error();
  }
}

// Attributes `cause` to `rank`, for the other ranks to read: "<call>: rank 2: <cause>".
Error blame(std::string_view call, int rank, const Error& cause);
// The same, unless `cause` names ranks already, as a time-out or a lost peer does.
Error blame_unless_attributed(std::string_view call, int rank, const Error& cause);

// "rank 2", "ranks 0, 1 and 3" or "ranks 0 to 199", from ascending ranks.
std::string name_ranks(std::span<const int> ranks);

// "rank 2", or "any rank" for any_source.
std::string name_source(int source);

// The ranks that `rank` waits for when it waits on `source`, which may be any_source.
std::vector<int> awaited_ranks(int source, int rank, int size);

// "1 element" or "2 elements".
std::string name_elements(uint64_t count);

// An Error as plain bytes, for shared memory or a socket. A long message is truncated. The ranks
// are stored as runs of consecutive ranks, of which the first 512 are kept.
class PackedError {
 public:
  PackedError() = default;
  explicit PackedError(const Error& error);

  Error unpack() const;

 private:
  Code code_ = Code::system;
  std::array<char, 1020> message_{};
  uint32_t run_count_ = 0;
  // The first and last rank of each run.
  std::array<std::array<uint16_t, 2>, kMaxRanksPerHost / 2> runs_{};
};

}  // namespace unisono::internal
