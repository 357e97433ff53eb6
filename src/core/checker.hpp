// Checks one rank's arguments. The backend checks that the ranks agree with each other.
#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include <unisono/transfer.hpp>

#include "core/call.hpp"
#include "core/one_sided.hpp"

namespace unisono::internal {

// Throws `invalid_argument` if `rank` is out of range. `role` names the argument, such as "root".
void check_rank(const char* role, int rank, int size);

// Checks the buffers of an all-reduce that does not go through a Call, such as a CUDA plan's.
void check_in_and_out(ConstBuffer in, ConstBuffer out);

// Checks the count and dtype of a symmetric allocation.
void check_array(size_t count, DType dtype);

// All checks throw `invalid_argument` or `unsupported`, and allocate nothing for good arguments.
class Checker {
 public:
  Checker(int rank, int size);

  // Also fills in the call's derived fields. For one thread at a time.
  void check(Call& call);

  // The checks below are thread-safe.
  void check(std::span<const Transfer> transfers, Millis timeout);
  void check_copy(ConstBuffer to, ConstBuffer from, const char* role, int peer) const;
  static void check(const Signal& signal);
  void check(const SignalWait& wait) const;

 private:
  struct Extent {
    uintptr_t begin;
    uintptr_t end;
    bool written;
  };

  static bool any_conflict(std::span<Extent> extents);

  void check_rank(const char* role, int rank) const { internal::check_rank(role, rank, size_); }
  void check_permute(Call& call);
  void check_as(Collective collective, Call& call);
  void check_overlap(const Shape& shape, Call& call);
  void add_names(Call& call) const;
  void count_blocks(Call& call) const;

  int rank_;
  int size_;
  std::vector<Extent> call_extents_;
  std::vector<int> sorted_targets_;
  std::mutex transfer_mutex_;
  std::vector<Extent> transfer_extents_;
};

}  // namespace unisono::internal
