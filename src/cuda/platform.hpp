// The GPU backends, as the registry sees them.
#pragma once

#include <memory>
#include <string>

#include "base/backend.hpp"

namespace unisono::internal {

std::string probe_cuda();
std::string probe_nccl();
std::string probe_nvshmem();

std::unique_ptr<Backend> build_cuda(std::unique_ptr<Backend> host, const Options& options);
std::unique_ptr<Backend> build_nccl(std::unique_ptr<Backend> host, const Options& options);
std::unique_ptr<Backend> build_nvshmem(std::unique_ptr<Backend> host, const Options& options);

std::shared_ptr<void> allocate_on_gpu(size_t bytes, int device);
void finalize_nvshmem(Millis timeout);

}  // namespace unisono::internal
