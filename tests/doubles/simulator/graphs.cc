// The simulated driver's captures and graphs. Nodes that do not depend on each other run at the
// same time.
#include <algorithm>
#include <set>
#include <utility>

#include "streams.hpp"

using namespace simulator;

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

struct CUgraph_st {
  CUstreamCaptureMode mode;
  std::vector<CUstream> streams;
  std::deque<CUgraphNode_st> nodes = {};
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
  std::vector<std::shared_ptr<void>> objects = {};
  cuuint64_t id = ++made;

  static inline std::atomic<cuuint64_t> made{0};
};

struct CUgraphExec_st {
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<void>> objects;
  Mark last_launch = {};
};

namespace {

std::mutex captures_mutex;
auto& captures = *new std::list<CUgraph>();
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

template <class Predicate>
CUresult invalidate_captures(const Predicate& is_in_the_way) {
  CUresult result = CUDA_SUCCESS;
  const std::scoped_lock lock(captures_mutex);
  for (CUgraph graph : captures) {
    if (!is_in_the_way(*graph)) continue;
    graph->invalidated = true;
    result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return result;
}

// Whether the stream that began the capture comes after all the work of the others.
bool is_joined(const CUgraph_st& graph) {
  std::set<size_t> before;
  std::vector<size_t> next;
  for (CUgraphNode node : graph.streams[0]->capture.nodes) next.push_back(node->index);
  while (!next.empty()) {
    const CUgraphNode_st& node = graph.nodes[next.back()];
    next.pop_back();
    if (before.insert(node.index).second)
      next.insert(next.end(), node.after.begin(), node.after.end());
  }
  return std::ranges::all_of(graph.streams, [&](CUstream stream) {
    return std::ranges::all_of(stream->capture.nodes,
                               [&](CUgraphNode node) { return before.contains(node->index); });
  });
}

// One launch of a graph. A node continues the branch of one that it depends on, if that is still
// the last there, and otherwise starts a branch.
class Launch {
 public:
  Launch(CUgraphExec_st& graph, CUstream_st& stream)
      : graph_(graph), stream_(stream), ends_(graph.nodes.size()) {}

  void run() {
    if (graph_.last_launch.valid()) stream_.await(graph_.last_launch);
    start_ = stream_.mark();
    for (const CUgraphNode_st& node : graph_.nodes) place(node);
    for (const Branch& branch : branches_) stream_.await(ends_[branch.last]);
    stream_.post([held = graph_.objects] {});
    graph_.last_launch = stream_.mark();
  }

 private:
  struct Branch {
    CUstream stream;
    size_t last;
  };

  CUstream branch_for(const CUgraphNode_st& node) {
    for (Branch& branch : branches_) {
      if (std::ranges::count(node.after, branch.last) != 0)
        return branch.last = node.index, branch.stream;
    }
    if (branches_.empty()) return branches_.emplace_back(&stream_, node.index).stream;
    if (stream_.branches.size() < branches_.size()) stream_.branches.emplace_back(stream_.context);
    CUstream fresh = &*std::next(stream_.branches.begin(), std::ssize(branches_) - 1);
    fresh->await(start_);
    return branches_.emplace_back(fresh, node.index).stream;
  }

  void place(const CUgraphNode_st& node) {
    if (ends_[node.index].valid()) return;
    for (const size_t earlier : node.after) place(graph_.nodes[earlier]);
    CUstream on = branch_for(node);
    for (const size_t earlier : node.after) on->await(ends_[earlier]);
    if (node.work) on->post(node.work);
    if (node.awaits != nullptr) {
      const std::scoped_lock lock(node.awaits->mutex);
      if (node.awaits->reached.valid()) on->await(node.awaits->reached);
    }
    ends_[node.index] = on->mark();
    if (node.records == nullptr) return;
    const std::scoped_lock lock(node.records->mutex);
    node.records->reached = ends_[node.index];
  }

  CUgraphExec_st& graph_;
  CUstream_st& stream_;
  Mark start_;
  std::vector<Mark> ends_;
  std::vector<Branch> branches_;
};

}  // namespace

CUgraphNode simulator::extend(Frontier& frontier) {
  CUgraphNode_st& node = frontier.graph->nodes.emplace_back(frontier.graph->nodes.size());
  for (CUgraphNode earlier : frontier.nodes) node.after.push_back(earlier->index);
  frontier.nodes = {&node};
  return &node;
}

void simulator::join_capture(CUstream stream, const Frontier& from) {
  const std::scoped_lock lock(captures_mutex);
  if (std::exchange(stream->capture.graph, from.graph) == nullptr)
    from.graph->streams.push_back(stream);
  for (CUgraphNode node : from.nodes) {
    if (std::ranges::count(stream->capture.nodes, node) == 0) stream->capture.nodes.push_back(node);
  }
}

CUresult simulator::invalidate_captures_in(CUcontext context) {
  return invalidate_captures(
      [&](const CUgraph_st& graph) { return graph.streams[0]->context == context; });
}

CUresult simulator::check_unsafe_call() {
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  block_if_driver_does();
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  return invalidate_captures([](const CUgraph_st& graph) {
    if (graph.thread == std::this_thread::get_id())
      return graph.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return graph.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture_mode == graph.mode;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  RESOLVE(hStream);
  *captureStatus = hStream->capture.graph != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                     : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** nodes, size_t* count) {
  RESOLVE(stream);
  if (const Frontier& frontier = stream->capture; frontier.graph != nullptr) {
    std::tie(*id, *graph) = std::pair(frontier.graph->id, frontier.graph);
    if (nodes != nullptr)
      std::tie(*nodes, *count) = std::pair(frontier.nodes.data(), frontier.nodes.size());
  }
  return cuStreamIsCapturing(stream, status);
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  if (resolve(hStream) != hStream || hStream == nullptr)
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const std::scoped_lock lock(captures_mutex);
  hStream->capture = {captures.emplace_back(new CUgraph_st{mode, {hStream}})};
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  const std::scoped_lock lock(captures_mutex);
  *phGraph = hStream->capture.graph;
  captures.remove(*phGraph);
  const CUresult result = (*phGraph)->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                          : is_joined(**phGraph)  ? CUDA_SUCCESS
                                                  : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
  for (CUstream stream : (*phGraph)->streams) stream->capture = {};
  if (result != CUDA_SUCCESS) delete std::exchange(*phGraph, nullptr);
  return result;
}

CUresult cuGraphAddEventRecordNode(CUgraphNode* phGraphNode, CUgraph hGraph,
                                   const CUgraphNode* dependencies, size_t numDependencies,
                                   CUevent event) {
  Frontier frontier{hGraph, {dependencies, dependencies + numDependencies}};
  return (*phGraphNode = extend(frontier))->records = event, CUDA_SUCCESS;
}

#undef cuGraphAddDependencies
extern "C" [[gnu::visibility("default")]] CUresult cuGraphAddDependencies(CUgraph /*graph*/,
                                                                          const CUgraphNode* from,
                                                                          const CUgraphNode* to,
                                                                          size_t count) {
  for (size_t i = 0; i < count; ++i) {
    if (std::ranges::count(to[i]->after, from[i]->index) != 0) return CUDA_ERROR_INVALID_VALUE;
    to[i]->after.push_back(from[i]->index);
  }
  return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject* object_out, void* ptr, CUhostFn destroy,
                            unsigned initialRefcount, unsigned flags) {
  if (initialRefcount != 1 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    return CUDA_ERROR_INVALID_VALUE;
  return *object_out = new CUuserObject_st{{ptr, destroy}}, CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                 unsigned flags) {
  if (count != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE) return CUDA_ERROR_INVALID_VALUE;
  graph->objects.push_back(std::move(object->object));
  return delete object, CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* phGraphExec, CUgraph hGraph,
                            unsigned long long /*flags*/) {
  return *phGraphExec = new CUgraphExec_st{hGraph->nodes, hGraph->objects}, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
  RESOLVE(hStream);
  return Launch(*hGraphExec, *hStream).run(), CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph) { return delete hGraph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) { return delete hGraphExec, CUDA_SUCCESS; }
