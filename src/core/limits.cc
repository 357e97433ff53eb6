// Checks of a group's size against the limits.
#include "core/limits.hpp"

#include "core/errors.hpp"

namespace unisono::internal {

void check_rank_and_size(int rank, int size) {
  if (size < 1 || size > kMaxRanks)
    reject("size {} is out of range: a communicator has 1 to {} ranks", size, kMaxRanks);
  if (rank < 0 || rank >= size)
    reject("rank {} is out of range: a group of {} has ranks 0 to {}", rank, size, size - 1);
}

void check_fits_one_host(int size) {
  if (size <= kMaxRanksPerHost) return;
  throw Error(Code::unsupported,
              fmt::format("size {} is past the limit of {} ranks a host", size, kMaxRanksPerHost));
}

}  // namespace unisono::internal
