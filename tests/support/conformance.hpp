// The scenarios of the conformance suite, which every backend runs in its own way.
#pragma once

#include <functional>

#include "support/trial.hpp"

namespace unisono::test::conformance {

using Check = std::function<void(const Scenario&)>;

// Every collective, in place and out of place, with even and uneven blocks.
void all_forms(const Check& check, size_t count);
void small_calls(const Check& check);
// Calls that take several chunks, on a backend whose staging buffers hold `stage_bytes`.
void several_chunks(const Check& check, size_t stage_bytes, int ranks);
void every_dtype_and_op(const Check& check);
void odd_counts_and_offsets(const Check& check);

// A Check that runs scenarios on host memory, by default as blocking calls.
Check on_host(Communicator& comm, Executor executor = {});

}  // namespace unisono::test::conformance
