// Runs the GPU code in 0.1.0's docs. Device d contributes d + 1, and each device prints its result.
#undef NDEBUG
#include <cuda.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>
#include <vector>

#include <unisono/cuda.hpp>
#include <unisono/unisono.hpp>

namespace {

void check(CUresult result) { assert(result == CUDA_SUCCESS); }

void cudaStreamSynchronize(CUstream stream) { check(cuStreamSynchronize(stream)); }

// Calls `block(stream, value)` with a float in the device's memory.
template <class Block>
void on_device(int device, const Block& block) {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  CUdeviceptr address = 0;
  float value = device + 1;
  check(cuDevicePrimaryCtxRetain(&context, device));
  check(cuCtxSetCurrent(context));
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  check(cuMemAlloc(&address, sizeof(value)));
  check(cuMemcpyAsync(address, reinterpret_cast<CUdeviceptr>(&value), sizeof(value), stream));
  block(stream, reinterpret_cast<float*>(address));
  check(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(&value), address, sizeof(value), stream));
  cudaStreamSynchronize(stream);
  std::printf("%g\n", value);
}

void run_communicator() {
  const int local_rank = std::atoi(std::getenv("LOCAL_RANK"));
  on_device(local_rank, [&](CUstream stream, float* device_floats) {
    const size_t count = 1;
#include "0.1.0/docs/gpu-1.cc"
  });
}

// check.sh cuts gpu-kernels-1.cc in two, where its comment says that the threads begin.
void run_plan() {
#include "plan-once.inc"
  std::vector<std::jthread> threads;
  for (const int device : {0, 1, 2, 3}) {
    threads.emplace_back([&, device] {
      on_device(device, [&](CUstream stream, float* value) {
        const unisono::Buffer in(value, 1);
        const unisono::Buffer out = in;
#include "plan-on-each-device.inc"
      });
    });
  }
}

}  // namespace

int main(int argc, char** argv) {
  assert(argc == 2);
  check(cuInit(0));
  std::string_view(argv[1]) == "plan" ? run_plan() : run_communicator();
}
