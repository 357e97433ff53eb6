// One collective call, described so that every rank can work out what it must get.
#pragma once

#include <cstdint>
#include <deque>
#include <ostream>
#include <vector>

#include <unisono/unisono.hpp>

#include "core/call.hpp"
#include "reference/reference.hpp"

namespace unisono::test {

using internal::Collective;

// Every collective except split.
std::vector<Collective> all_collectives();

struct Scenario {
  // With up to about `most_bytes` in a block.
  static Scenario random(uint64_t seed, size_t most_bytes);

  Collective collective = Collective::all_reduce;
  size_t count = 0;  // of a block
  DType dtype = DType::f32;
  Op op = Op::sum;
  bool in_place = false;
  bool uneven = false;  // lists of blocks, of up to `count` elements, where the collective has them
  bool hostile = false;  // NaNs, infinities and subnormals
  uint64_t seed = 0;     // picks the values, root, pairs, counts and misalignments
  bool exact = false;    // only values that reduce to the same bits in any order
};

std::ostream& operator<<(std::ostream& out, const Scenario& scenario);

// While it lives, this thread's trials take their buffers from a symmetric array, one at a time.
class SymmetricTrials {
 public:
  SymmetricTrials(Communicator& comm, size_t bytes);
  SymmetricTrials(const SymmetricTrials&) = delete;
  SymmetricTrials& operator=(const SymmetricTrials&) = delete;
  ~SymmetricTrials();

  bool enabled = true;
  SymmetricArray<std::byte> arena;
};

// One rank's buffers for a scenario. Each is misaligned, and lies between guard bytes.
class Trial {
 public:
  Trial(const Scenario& scenario, int rank, int size);

  // All the trial's memory. A caller that copies it elsewhere passes start() a `relocate`, which
  // maps each buffer to its copy.
  std::vector<internal::Bytes> memory() const;
  Future start(Communicator& comm, Executor executor = {},
               const std::function<Buffer(Buffer)>& relocate = nullptr) const;

  // Expects the right output, and all other bytes as they were.
  void verify() const;
  void verify_untouched() const;

 private:
  struct Region {
    reference::Data storage;
    internal::Bytes actual = {};
    reference::Data before = {};
  };

  uint64_t draw(uint64_t purpose, int a = 0, int b = 0) const;
  size_t count(int from, int to) const;
  std::optional<int> source_of(int rank) const;
  reference::Data period(int from, int to) const;
  reference::Data expected(int from) const;
  Buffer allocate(size_t count);
  std::vector<Buffer> allocate_blocks(bool per_rank, bool outputs);
  static Buffer whole(const std::vector<Buffer>& blocks);

  Scenario scenario_;
  internal::Shape shape_;
  int rank_;
  int size_;
  int root_;
  bool listed_;
  size_t arena_used_ = 0;
  std::deque<Region> regions_;
  std::vector<Buffer> in_;
  std::vector<Buffer> out_;
  std::vector<int> targets_;
};

// Runs a scenario to its end, and verifies it.
void check(Communicator& comm, const Scenario& scenario, Executor executor = {});

}  // namespace unisono::test
