// The events and graph nodes that order calls.
#include "cuda/driver/call_order.hpp"

#include "core/errors.hpp"
#include "cuda/platform.hpp"
#include "os/task.hpp"

namespace unisono::internal {
namespace {

// Gives the graph a share of `owned`. The driver calls `drop` when the graph is gone, and forbids
// driver calls inside it. So another thread frees what is owned.
void share_with(CUgraph graph, std::shared_ptr<void> owned) {
  using Share = std::shared_ptr<void>;
  const CUhostFn drop = [](void* share) {
    caught([&] { Task([share] { delete static_cast<Share*>(share); }); });
  };
  CUuserObject object = nullptr;
  auto share = std::make_unique<Share>(std::move(owned));
  UNISONO_CUDA(cuUserObjectCreate, &object, share.get(), drop, 1,
               CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  std::ignore = share.release();
  UNISONO_CUDA(cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

}  // namespace

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status{};
  UNISONO_CUDA(cuStreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool is_tied_to_thread(void* stream, int device) {
  const ScopedCudaContext in_context(Device::open(device));
  return stream == CU_STREAM_PER_THREAD || is_capturing(static_cast<CUstream>(stream));
}

CallOrder::CallOrder(const Device& device) : events_(std::make_shared<Resources>(device)) {
  const ScopedCudaContext in_context(device);
  last_call_ = create_event(*events_);
  last_captured_ = create_event(*events_);
  kept_.push_back(events_);
}

void CallOrder::run(CUstream stream, FunctionRef<void()> enqueue) {
  if (is_capturing(stream)) return run_captured(stream, enqueue);
  UNISONO_CUDA(cuStreamWaitEvent, stream, last_call_, 0);
  enqueue();
  UNISONO_CUDA(cuEventRecord, last_call_, stream);
}

void CallOrder::run_captured(CUstream stream, FunctionRef<void()> enqueue) {
  CUstreamCaptureStatus status{};
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  UNISONO_CUDA(cuStreamGetCaptureInfo_v2, stream, &status, &id, &graph, nullptr, nullptr);
  if (capture_ && capture_->id == id) {
    UNISONO_CUDA(cuStreamWaitEvent, stream, last_captured_, 0);
  } else {
    UNISONO_CUDA(cuStreamWaitEvent, stream, last_call_, CU_EVENT_WAIT_EXTERNAL);
    for (const std::shared_ptr<void>& owned : kept_) share_with(graph, owned);
    capture_.emplace(id);
  }
  enqueue();
  UNISONO_CUDA(cuEventRecord, last_captured_, stream);

  // The stream's later work does not depend on the record, which therefore delays none of it.
  const CUgraphNode* nodes = nullptr;
  size_t count = 0;
  UNISONO_CUDA(cuStreamGetCaptureInfo_v2, stream, &status, &id, &graph, &nodes, &count);
  const std::vector<CUgraphNode> last(nodes, nodes + count);
  CUgraphNode& record = capture_->record;
  if (record == nullptr)
    UNISONO_CUDA(cuGraphAddEventRecordNode, &record, graph, nullptr, 0, last_call_);
  for (CUgraphNode node : last) {
    if (capture_->before_record.insert(node).second)
      UNISONO_CUDA(cuGraphAddDependencies_v1, graph, &node, &record, 1);
  }
}

}  // namespace unisono::internal
