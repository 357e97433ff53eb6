// One collective at one size: its buffers, its call, and the check of its result.
#pragma once

#include <string_view>
#include <vector>

#include <unisono/unisono.hpp>

#include "core/call.hpp"
#include "cuda/gpu_stream.hpp"
#include "reference/reference.hpp"

namespace unisono::tools {

struct Task {
  // The collective's name on the command line.
  std::string_view name() const { return sendrecv ? "sendrecv" : shape().name; }
  const internal::Shape& shape() const { return internal::shape_of(collective); }

  // What each link carries for each byte of the message, as nccl-tests defines it.
  double bus_factor(int ranks) const;

  internal::Collective collective = internal::Collective::all_reduce;
  bool sendrecv = false;  // a permute made of a send and a receive
  DType dtype = DType::f32;
  Op op = Op::sum;
  bool in_place = false;
  bool symmetric = false;
  bool fresh = false;           // each call also rewrites its input and reads its output
  std::optional<int> gpu = {};  // the GPU whose memory and stream the task uses
};

class Workload {
 public:
  // `bytes` is the longer of a rank's input and output. It is rounded down to whole blocks.
  Workload(Communicator& comm, const Task& task, size_t bytes);

  size_t bytes() const { return std::max(in_.bytes(), out_.bytes()); }
  size_t block_count() const { return block_count_; }

  // Writes the input, and junk to the output.
  void reset();

  void call();
  // On a GPU: from now on, call() replays a graph of `calls` calls.
  void capture(size_t calls);
  // Waits for the calls so far, and throws their error.
  void finish() const;

  // Counts the wrong elements in this rank's output. Valid after reset() and one call, or after any
  // number of calls if the task is not in place.
  size_t count_wrong() const;

 private:
  void start() const;
  Buffer allocate(size_t count);
  Buffer block(Buffer whole, int index) const;
  reference::Data pattern(int rank, int block) const;
  reference::Data expected(int block) const;
  int previous() const { return (rank_ + size_ - 1) % size_; }
  int next() const { return (rank_ + 1) % size_; }

  Communicator& comm_;
  Task task_;
  int rank_;
  int size_;
  size_t block_count_;
  std::unique_ptr<internal::GpuStream> stream_;
  Executor executor_;
  std::function<void()> replay_;
  std::vector<Memory> ordinary_;
  std::vector<SymmetricBuffer> symmetric_;
  Buffer in_;
  Buffer out_;
};

}  // namespace unisono::tools
