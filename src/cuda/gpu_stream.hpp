// What the command needs of a GPU, to fill its buffers and to time its calls.
#pragma once

#include <memory>

#include "core/streams.hpp"

namespace unisono::internal {

// Throws `unsupported` if there is none.
int count_gpus();

class GpuStream {
 public:
  static std::unique_ptr<GpuStream> create(int device);

  GpuStream() = default;
  GpuStream(const GpuStream&) = delete;
  GpuStream& operator=(const GpuStream&) = delete;
  virtual ~GpuStream() = default;

  virtual Stream handle() const = 0;
  // Both wait for the stream. Either side of a copy may be host memory.
  virtual void copy(ConstBytes from, void* to) const = 0;
  virtual void synchronize() const = 0;
  // Captures what `enqueue` puts on the stream. The result replays it, and must not outlive this.
  virtual std::function<void()> capture(const std::function<void()>& enqueue) = 0;
};

}  // namespace unisono::internal
