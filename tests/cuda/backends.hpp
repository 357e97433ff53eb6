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
  const char* defect = "";  // of every simulated device
  int devices = 0;          // that the ranks share, if not all there are
};

void PrintTo(const GpuGroup& group, std::ostream* out);

// Why this machine cannot run it, if it cannot.
std::string obstacle_to(const GpuGroup& group);

#define REQUIRE_MACHINE_FOR(...) \
  if (const std::string why = obstacle_to(__VA_ARGS__); !why.empty()) GTEST_SKIP() << why

void run_on_gpus(const GpuGroup& group, const std::function<void(const GpuRank&)>& body);

// A function of a double, which the library must have loaded.
template <class Function>
Function* probe_of(const char* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen(library, RTLD_NOW | RTLD_NOLOAD), name));
}

inline int ask_nccl_double(const std::string& count) {
  return probe_of<int()>("libnccl.so.2", ("nccl_double_" + count).c_str())();
}

}  // namespace unisono::test
