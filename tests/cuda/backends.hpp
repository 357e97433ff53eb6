// Running a test's body on every rank of a group with a GPU backend.
#pragma once

#include <dlfcn.h>

#include "gpu.hpp"
#include "support/trial.hpp"

namespace unisono::test {

struct GpuRank {
  Executor executor() const { return on(gpu.stream); }
  // Runs a scenario in device memory, and verifies it.
  void check(const Scenario& scenario) const;
  Future all_reduce(size_t count = 100) const {
    return comm.all_reduce(gpu.at(0, count, DType::i32), executor());
  }

  const Gpu& gpu;
  Communicator& comm;
};

struct GpuGroup {
  std::string backend;
  int ranks = 3;
  Placement placement = Placement::processes;
  Options options = test_options();
  const char* defect = "";  // SIMULATOR_DEFECT, for every simulated device
  int devices = 0;          // how many GPUs the ranks share; 0 for all that exist
};

void PrintTo(const GpuGroup& group, std::ostream* out);

// Returns why this machine cannot run `group`, or an empty string if it can.
std::string reason_to_skip(const GpuGroup& group);

#define REQUIRE_MACHINE_FOR(...) \
  if (const std::string why = reason_to_skip(__VA_ARGS__); !why.empty()) GTEST_SKIP() << why

void run_on_gpus(const GpuGroup& group, const std::function<void(const GpuRank&)>& body);

// Looks up a test hook in the double of a vendor library, which Unisono must already have loaded.
template <class Function>
Function* test_hook(const char* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen(library, RTLD_NOW | RTLD_NOLOAD), name));
}

inline int ask_nccl_double(const std::string& count) {
  return test_hook<int()>("libnccl.so.2", ("nccl_double_" + count).c_str())();
}

}  // namespace unisono::test
