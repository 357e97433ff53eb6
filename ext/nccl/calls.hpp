// Calls and groups. Each function here implements the Layer's of the same name.
#pragma once

#include <future>

#include "layer.hpp"

namespace unisono::nccl {

ncclResult_t enqueue(const Call& call);
ncclResult_t destroy_op(ncclRedOp_t op, ncclComm_t comm);
ncclResult_t start_group();
ncclResult_t end_group(ncclSimInfo_t* simulation);

// Waits for `work`, or leaves that to the end of this thread's group. If `blocks` is false, nobody
// waits, and the result is ncclInProgress.
ncclResult_t conclude(std::shared_future<ncclResult_t> work, bool blocks);

// Unlike with std::async, nobody has to wait for the thread.
template <class Body>
std::shared_future<ncclResult_t> on_own_thread(Body body) {
  std::packaged_task<ncclResult_t()> task(std::move(body));
  std::shared_future<ncclResult_t> result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

}  // namespace unisono::nccl
