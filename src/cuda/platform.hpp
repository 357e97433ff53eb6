// The entry points of the GPU backends, for the backend registry.
#pragma once

#include <memory>
#include <string>

#include "core/backend.hpp"

namespace unisono::internal {

// The GPU of this thread's CUDA context, or 0 if it has none.
int current_gpu();
// Whether only the calling thread, and only now, can enqueue on `stream`: it is that thread's
// default stream, or is capturing.
bool is_tied_to_thread(void* stream, int device);

std::string probe_cuda();
std::string probe_nccl();
std::string probe_nvshmem();

std::unique_ptr<Backend> build_cuda(std::unique_ptr<Backend> host, const Options& options);
std::unique_ptr<Backend> build_nccl(std::unique_ptr<Backend> host, const Options& options);
std::unique_ptr<Backend> build_nvshmem(std::unique_ptr<Backend> host, const Options& options);

std::shared_ptr<void> allocate_on_gpu(size_t bytes, int device);
std::shared_ptr<void> allocate_for_nccl(size_t bytes, int device);

// A collective on `host`, which must span all of the job's processes. Starts NVSHMEM if necessary.
std::unique_ptr<Allocation> allocate_on_nvshmem(Backend& host, const Options& options,
                                                size_t bytes);
bool has_nvshmem_started();
void finalize_nvshmem(Millis timeout);

}  // namespace unisono::internal
