// Who is in the wrong when ranks disagree on a value.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <unisono/error.hpp>
#include <unisono/types.hpp>

#include "core/function_ref.hpp"

namespace unisono::internal {

// A rank's value, or nothing if it has no say.
using ValueOfRank = FunctionRef<std::optional<uint64_t>(int rank)>;

bool values_differ(ValueOfRank ballots, int size);

// A `mismatch` that names those who differ from the largest party, or in a tie from the party of
// the lowest rank: "<prefix>rank 2 <says(a)>, ranks 0 and 1 <says(b)>".
Error mismatch_with_majority(ValueOfRank ballots, int size, const std::string& prefix,
                             FunctionRef<std::string(uint64_t)> says);

// What a rank asks of a symmetric allocation.
struct ArrayRequest {
  uint64_t count;
  uint64_t dtype;
};

// Throws such a `mismatch` unless all ask for the same.
void require_same_array(FunctionRef<ArrayRequest(int rank)> requests, int size,
                        const std::string& prefix);

}  // namespace unisono::internal
