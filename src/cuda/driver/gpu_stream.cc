// Implements GpuStream with the CUDA driver.
#include "cuda/gpu_stream.hpp"

#include "cuda/driver/driver.hpp"

namespace unisono::internal {
namespace {

class DriverStream final : public GpuStream {
 public:
  explicit DriverStream(int ordinal) : device_(Device::open(ordinal)), resources_(device_) {
    const ScopedCudaContext in_context(device_);
    stream_ = create_stream(resources_);
  }

  Stream handle() const override { return stream_; }

  // A copy to pageable memory blocks inside the driver, where it could keep a peer from launching.
  // So wait for the stream's earlier work first.
  void copy(ConstBytes from, void* to) const override {
    const ScopedCudaContext in_context(device_);
    synchronize();
    copy_on(stream_, from, to);
    synchronize();
  }

  void synchronize() const override {
    const ScopedCudaContext in_context(device_);
    UNISONO_CUDA(cuStreamSynchronize, stream_);
  }

  std::function<void()> capture(const std::function<void()>& enqueue) override {
    const ScopedCudaContext in_context(device_);
    CUgraph graph = nullptr;
    CUgraphExec replay = nullptr;
    UNISONO_CUDA(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    enqueue();
    UNISONO_CUDA(cuStreamEndCapture, stream_, &graph);
    resources_.release_with(driver().cuGraphDestroy, graph);
    UNISONO_CUDA(cuGraphInstantiate, &replay, graph, 0);
    resources_.release_with(driver().cuGraphExecDestroy, replay);
    return [this, replay] {
      const ScopedCudaContext launching(device_);
      UNISONO_CUDA(cuGraphLaunch, replay, stream_);
    };
  }

 private:
  Device device_;
  Resources resources_;
  CUstream stream_ = nullptr;
};

}  // namespace

int count_gpus() {
  int count = 0;
  UNISONO_CUDA(cuDeviceGetCount, &count);
  if (count == 0) throw Error(Code::unsupported, "this process sees no GPU");
  return count;
}

std::unique_ptr<GpuStream> GpuStream::create(int device) {
  return std::make_unique<DriverStream>(device);
}

}  // namespace unisono::internal
