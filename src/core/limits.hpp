// The limits on the size of a group.
#pragma once

namespace unisono::internal {

inline constexpr int kMaxRanksPerHost = 1024;
inline constexpr int kMaxRanks = 65536;

// Throws `invalid_argument` unless `size` is within the limit and `rank` is in [0, size).
void check_rank_and_size(int rank, int size);
void check_fits_one_host(int size);

}  // namespace unisono::internal
