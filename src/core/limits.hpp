#pragma once

namespace unisono::internal {

inline constexpr int kMaxRanksPerHost = 1024;
inline constexpr int kMaxRanks = 65536;

// Throws unless `rank` of `size` is a place in a group that we can form.
void check_rank_and_size(int rank, int size);
void check_fits_one_host(int size);

}  // namespace unisono::internal
