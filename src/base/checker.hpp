// Checks one rank's arguments. Whether the ranks agree is the backend's to find out.
#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include <unisono/transfer.hpp>

#include "base/call.hpp"

namespace unisono::internal {

// Both checks throw `invalid_argument` or `unsupported`, and allocate nothing for good arguments.
class Checker {
 public:
  Checker(int rank, int size);

  // Also fills in the call's derived fields. For one thread at a time.
  void check(Call& call);

  // Thread-safe.
  void check(std::span<const Transfer> transfers, Millis timeout);

 private:
  struct Extent {
    uintptr_t begin;
    uintptr_t end;
    bool written;
  };

  static bool any_conflict(std::span<Extent> extents);

  void check_rank(const char* role, int rank) const;
  void check_permute(Call& call);
  void check_overlap(Call& call);
  void count_blocks(Call& call) const;

  int rank_;
  int size_;
  std::vector<Extent> call_extents_;
  std::vector<int> sorted_targets_;
  std::mutex transfer_mutex_;
  std::vector<Extent> transfer_extents_;
};

}  // namespace unisono::internal
