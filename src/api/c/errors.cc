// The C interface: errors, and the values that it shares with C++.
#include <algorithm>
#include <array>

#include "api/c/handles.hpp"

namespace unisono::internal {
namespace {

// Enumerators are converted by value. The C and C++ enums both count up without gaps, so checking
// the last value of each is enough.
static_assert(UNISONO_SYSTEM == static_cast<int>(Code::system) + 1);
static_assert(UNISONO_C128 == static_cast<int>(DType::c128));
static_assert(UNISONO_BIT_XOR == static_cast<int>(Op::bit_xor));
static_assert(UNISONO_INLINED_TWO_SHOT == static_cast<int>(Algorithm::inlined_two_shot));
static_assert(UNISONO_SIGNAL_ADD == static_cast<int>(SignalOp::add));
static_assert(UNISONO_LE == static_cast<int>(Compare::le));
static_assert(UNISONO_ANY_SOURCE == any_source && UNISONO_NO_COLOR == no_color);

// A thread's latest error. It has no destructor, because thread-local destructors run before atexit
// handlers, which may still call the library.
struct LatestError {
  std::array<char, 2048> message;
  std::array<int, kMaxRanksPerHost> ranks;
  size_t rank_count;
};
thread_local LatestError latest;

unisono_status record_parts(Code code, std::string_view message, std::span<const int> ranks) {
  latest.message.at(message.copy(latest.message.data(), latest.message.size() - 1)) = '\0';
  latest.rank_count = std::min(ranks.size(), latest.ranks.size());
  std::ranges::copy(ranks.first(latest.rank_count), latest.ranks.begin());
  return static_cast<unisono_status>(code) + 1;
}

}  // namespace

unisono_status record(const Error& error) noexcept {
  return record_parts(error.code(), error.what(), error.ranks());
}

unisono_status record_current_error() noexcept {
  try {
    return record(current_error());
  } catch (...) {
    return record_parts(Code::out_of_memory, "out of memory", {});
  }
}

}  // namespace unisono::internal

using namespace unisono;
using namespace unisono::internal;

// These views are of string literals, so they are null-terminated.
// NOLINTBEGIN(bugprone-suspicious-stringview-data-usage)
const char* unisono_version() { return version().data(); }

const char* unisono_status_name(unisono_status status) {
  if (status < UNISONO_OK) return "unknown";
  return status == UNISONO_OK ? "ok" : to_string(static_cast<Code>(status - 1)).data();
}
// NOLINTEND(bugprone-suspicious-stringview-data-usage)

size_t unisono_size_of(unisono_dtype dtype) { return size_of(static_cast<DType>(dtype)); }

const char* unisono_last_error() { return latest.message.data(); }

const int* unisono_last_error_ranks(size_t* count) {
  if (count != nullptr) *count = latest.rank_count;
  return latest.ranks.data();
}
