// One thread of a kernel, interpreted.
#pragma once

#include <algorithm>

#include "../memory.hpp"
#include "race_check.hpp"

namespace simulator::ptx {

// What the threads of one block share.
struct BlockContext {
  const Kernel& kernel;
  const std::vector<std::byte>& parameters;
  bool drops_remote_writes;
  std::vector<std::byte> shared;  // the static part, and then the dynamic part
  RaceCheck shared_check = {};
};

// Latency, counted in one-way trips between GPUs. A remote load takes two trips, and the loads
// between two points of synchronisation overlap. A remote store takes one trip, and a release that
// must wait for the store's acknowledgement takes one more.
struct Trips {
  void join(const Trips& other) {
    ready = loaded = std::max(loaded, other.loaded);
    acknowledged = std::max(acknowledged, other.acknowledged);
  }

  uint32_t ready = 0;         // when the next load can start
  uint32_t loaded = 0;        // when all loads so far have returned
  uint32_t acknowledged = 0;  // when all stores so far are known to have arrived
};

// What this process's kernels have done since the last simulator_take_traffic().
struct LinkUse {
  uint32_t start = 0;
  uint32_t end = 0;
  uint64_t bytes = 0;  // that GPUs have sent
};
inline LinkUse traffic;  // under machine_mutex()

// A trap or a bad address, after which a real context is dead.
struct Crash {
  std::string why;
};

class Thread {
 public:
  enum class State { ready, polling, at_barrier, exited };

  // Of `registers`, only kThreads and kBlocks need to be initialised.
  Thread(BlockContext& block, ThreadOrder own, uint64_t* registers);

  // Runs for at most `accesses` accesses to memory. Throws Crash.
  State run(unsigned accesses);

  // For a thread at a barrier: vote() is its predicate, and leave_barrier() gives it the block's
  // result.
  bool vote() const;
  void leave_barrier(bool any, bool all);

  ThreadOrder order;
  Trips trips{traffic.start, traffic.start, traffic.start};
  uint64_t steps = 0;
  bool has_written = false;  // since the scheduler last cleared this flag

 private:
  struct Target {
    std::byte* data;
    RaceCheck* check;
    size_t offset;
    bool remote;
  };

  uint64_t read(const Operand& operand) const { return registers_[operand.reg] + operand.constant; }
  uint64_t& output(const Instruction& instruction, int index = 0) {
    return registers_[instruction.operands[index].reg];
  }

  [[noreturn]] void crash(const Instruction& instruction, const char* why) const;
  Target locate(const Instruction& instruction, uint64_t address, unsigned bytes) const;
  std::vector<Target> locate_members(const Instruction& instruction, uint64_t address) const;
  uint64_t load_element(const Instruction& instruction, const Target& target, int index);
  void store_element(const Instruction& instruction, const Target& target, int index,
                     uint64_t value);
  void check(const Instruction& instruction, const Target& target, int index, bool writes);
  void await_stores(Semantics semantics);
  void load(const Instruction& instruction);
  void store(const Instruction& instruction);
  void update(const Instruction& instruction);

  BlockContext* block_;
  uint64_t* registers_;
  size_t next_ = 0;
  bool has_polled_ = false;
};

}  // namespace simulator::ptx
