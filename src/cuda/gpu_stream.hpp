// What the `unisono` command needs of a GPU, to fill its buffers and to time its calls.
#pragma once

#include <memory>

#include "core/streams.hpp"

namespace unisono::internal {

// Throws `unsupported` if this process sees no GPU.
int count_gpus();

class GpuStream {
 public:
  static std::unique_ptr<GpuStream> create(int device);

  GpuStream() = default;
  GpuStream(const GpuStream&) = delete;
  GpuStream& operator=(const GpuStream&) = delete;
  virtual ~GpuStream() = default;

  virtual Stream handle() const = 0;
  // copy() and synchronize() both wait for the stream. Either side of a copy may be host memory.
  virtual void copy(ConstBytes from, void* to) const = 0;
  virtual void synchronize() const = 0;
  // Captures what `enqueue` puts on the stream as a graph. The returned function replays the graph,
  // and must not outlive this object.
  virtual std::function<void()> capture(const std::function<void()>& enqueue) = 0;
};

}  // namespace unisono::internal
