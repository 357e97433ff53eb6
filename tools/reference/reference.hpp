// The numerics contract in plain scalar code. The benchmark and the tests check results against it,
// so it shares nothing with the library's kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <unisono/types.hpp>

namespace unisono::reference {

using Data = std::vector<std::byte>;

std::vector<DType> all_dtypes();
std::vector<Op> all_ops();

// The inputs are in rank order, and of one length.
Data reduce(DType dtype, Op op, std::span<const Data> inputs);

// How many elements differ in their bits. Any NaN equals any other.
size_t count_differences(DType dtype, std::span<const std::byte> a, std::span<const std::byte> b);

// Finite values whose sum depends on the order of adding.
Data random_values(DType dtype, size_t count, uint64_t seed);

// Any bits at all, with zeros, infinities and NaNs far more often than chance would have them.
Data hostile_values(DType dtype, size_t count, uint64_t seed);

// Floats are 2 or -2, so that a few of them reduce to the same bits in any order.
Data exact_values(DType dtype, size_t count, uint64_t seed);

// Fills `to` with repeats of `period`.
void tile(const Data& period, std::span<std::byte> to);

}  // namespace unisono::reference
