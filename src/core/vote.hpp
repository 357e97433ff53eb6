// Decides which ranks to blame when the ranks disagree on a value.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <unisono/error.hpp>
#include <unisono/types.hpp>

#include "core/function_ref.hpp"

namespace unisono::internal {

// Returns a rank's value, or nothing if that rank is left out of the comparison.
using ValueOfRank = FunctionRef<std::optional<uint64_t>(int rank)>;

bool values_differ(ValueOfRank value_of, int size);

// A `mismatch` that blames the ranks whose value is not the most common one. In a tie, the value of
// the lowest rank wins. The text is "<prefix>rank 2 <says(a)>, ranks 0 and 1 <says(b)>".
Error mismatch_with_majority(ValueOfRank value_of, int size, const std::string& prefix,
                             FunctionRef<std::string(uint64_t)> says);

// One rank's arguments to a symmetric allocation.
struct ArrayRequest {
  uint64_t count;
  uint64_t dtype;
};

// Throws a mismatch_with_majority() unless all ranks ask for the same dtype and count.
void require_same_array(FunctionRef<ArrayRequest(int rank)> requests, int size,
                        const std::string& prefix);

}  // namespace unisono::internal
