// Running a test's body on several ranks, each with a GPU: a simulated one, or a real one.
#pragma once

#include <cuda.h>

#include <unisono/cuda.hpp>

#include "reference/reference.hpp"
#include "support/group.hpp"

#define EXPECT_CUDA(call) EXPECT_EQ(call, CUDA_SUCCESS)

namespace unisono::test {

// Whether the driver is the simulator. Tests of defects, and tests that need a device for each
// rank, run only on the simulator.
bool is_simulated();

#define REQUIRE_SIMULATOR() \
  if (!is_simulated()) GTEST_SKIP() << "it needs the simulator"

// Whether this machine has a GPU for each of `ranks` ranks, and supports multicast between them.
bool has_switch_for(int ranks);

// One rank's device, with a stream and some memory. Uploading, downloading and synchronising make
// its CUDA context current.
class Gpu {
 public:
  static constexpr size_t kArenaBytes = 8 << 20;

  Gpu(int own_rank, int ranks, int ordinal);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  Buffer at(size_t offset, size_t count, DType dtype = DType::f32) const;
  void upload(const reference::Data& data, size_t offset) const;
  reference::Data download(size_t offset, size_t bytes) const;
  void synchronize() const;

  int rank;
  int size;
  CUstream stream = nullptr;

 private:
  void enter() const { EXPECT_CUDA(cuCtxSetCurrent(context_)); }

  CUcontext context_ = nullptr;
  CUdeviceptr arena_ = 0;
};

// A CUDA graph, captured from what `enqueue` puts on the GPU's stream.
class Graph {
 public:
  Graph(const Gpu& gpu, const std::function<void()>& enqueue,
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { EXPECT_CUDA(cuGraphExecDestroy(replay_)); }

  void replay() const { EXPECT_CUDA(cuGraphLaunch(replay_, stream_)); }

 private:
  CUstream stream_;
  CUgraphExec replay_ = nullptr;
};

struct Case {
  size_t count;
  DType dtype = DType::f32;
  Op op = Op::sum;
  uint64_t seed = 0;  // also picks the alignments, and whether the call is in place
  bool hostile = false;
  bool exact = false;  // only values whose sum is the same in any order
};

// Expects `all_reduce` to give the reference's bits, and to leave all other bytes alone.
void check_on(const Gpu& gpu, const Case& trial,
              const std::function<void(ConstBuffer, Buffer)>& all_reduce);

struct PlannedRank {
  void execute(size_t count, DType dtype = DType::f32, Op op = Op::sum) const;
  void check(const Case& trial) const;

  // Waits for the kernels, and throws the clique's failure.
  void finish() const;

  const Gpu& gpu;
  cuda::AllReducePlan& plan;
  DeviceId device;
  Communicator& comm;
};

struct Setting {
  Placement placement = Placement::threads;
  int ranks = 3;
  cuda::PlanOptions plan = {};
  std::chrono::milliseconds timeout = 60s;
  bool initializes = true;
};

// Runs `body` on every rank, with an AllReducePlan that the threads of a process share. The ranks
// run in child processes, so the calling process never starts the driver and can still fork.
void run_planned(const Setting& setting, const std::function<void(const PlannedRank&)>& body);

// The GPU for `rank`. Ranks share GPUs if there are too few. Starts the driver, so call it only in
// a child process.
int ordinal_for(int rank);

}  // namespace unisono::test
