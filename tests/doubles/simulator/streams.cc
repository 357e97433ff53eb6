// The simulated driver's streams, events and graphs. Each stream is a thread, and a graph is the
// captured work in the order issued. The null stream is one more stream of its context: unlike the
// real one, it does not wait for the others.
//
// For the race check, work is ordered after everything that its stream or the host has waited for.
// All host threads count as one.
#include <pthread.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "driver.hpp"
#include "ptx/ordering.hpp"

using namespace simulator;
using Work = std::function<void()>;
using Mark = std::shared_future<ptx::Clock>;  // a point in a stream, and all that came before it

namespace {

std::mutex host_mutex;
auto& host_clock = *new ptx::Clock();

void await_on_host(const Mark& mark) {
  const ptx::Clock& reached = mark.get();
  const std::scoped_lock lock(host_mutex);
  host_clock.join(reached);
}

ptx::Clock& stream_clock() { return ptx::StreamOrder::of_this_thread().clock; }

}  // namespace

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

struct CUgraph_st {
  std::vector<Work> works;
  std::vector<CUstream> streams;
  CUstreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
  std::vector<std::shared_ptr<void>> objects = {};
  cuuint64_t id = ++made;

  static inline std::atomic<cuuint64_t> made{0};
};

struct CUgraphExec_st {
  std::vector<Work> works;  // the last holds the graph's user objects
};

struct CUevent_st {
  CUcontext context;
  std::mutex mutex = {};
  Mark reached = {};
  CUgraph graph = nullptr;
};

struct CUstream_st {
  explicit CUstream_st(CUcontext owner) : context(owner), thread([this] { serve(); }) {}
  ~CUstream_st() { push(nullptr); }

  void post(Work work) {
    push([before = (std::scoped_lock(host_mutex), ptx::Clock(host_clock)), work = std::move(work)] {
      stream_clock().join(before);
      work();
    });
  }

  void push(Work work) {
    const std::scoped_lock lock(mutex);
    works.push_back(std::move(work));
    posted.notify_one();
  }

  Mark mark() {
    const auto promise = std::make_shared<std::promise<ptx::Clock>>();
    Mark reached = promise->get_future();
    post([promise] { promise->set_value(stream_clock()); });
    return reached;
  }

  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      posted.wait(lock, [&] { return !works.empty(); });
      const Work work = std::move(works.front());
      works.pop_front();
      lock.unlock();
      if (!work) return;
      work();
    }
  }

  CUcontext context;
  CUgraph capture = nullptr;
  std::mutex mutex;
  std::condition_variable posted;
  std::deque<Work> works;
  std::jthread thread;
};

namespace {

struct Streams {
  std::mutex mutex;
  std::list<CUstream_st> all;
  std::array<CUstream, kDevices> defaults{};
  std::list<CUgraph> captures = {};
  Streams* inherited = nullptr;  // the parent process's, kept so that they do not look leaked
};

// Never destroyed, because a stream's thread may be blocked for ever. A forked child has none of
// the threads, so it starts afresh.
Streams* streams = [] {
  pthread_atfork(nullptr, nullptr, [] { streams = new Streams{{}, {}, {}, {}, streams}; });
  return new Streams();
}();
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// Maps the default streams' handles to the current context's default stream, or to null if the
// thread has no context.
CUstream resolve(CUstream stream) {
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
    return stream;
  CUcontext context = current_context();
  if (context == nullptr) return nullptr;
  const std::scoped_lock lock(streams->mutex);
  CUstream& known = streams->defaults.at(context->device);
  if (known == nullptr) known = &streams->all.emplace_back(context);
  return known;
}

template <class Predicate>
CUresult invalidate_captures(const Predicate& is_in_the_way) {
  CUresult result = CUDA_SUCCESS;
  const std::scoped_lock lock(streams->mutex);
  for (CUgraph graph : streams->captures) {
    if (!is_in_the_way(*graph)) continue;
    graph->invalidated = true;
    result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return result;
}

}  // namespace

#define RESOLVE(stream)       \
  (stream) = resolve(stream); \
  if ((stream) == nullptr) return CUDA_ERROR_INVALID_CONTEXT

CUresult simulator::check_unsafe_call() {
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  return invalidate_captures([](const CUgraph_st& graph) {
    if (graph.thread == std::this_thread::get_id())
      return graph.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return graph.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture_mode == graph.mode;
  });
}

// Synchronising the context would wait for any stream that is capturing, so no capture mode allows
// it.
CUresult cuCtxSynchronize() {
  CUcontext context = current_context();
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (const CUresult refused = invalidate_captures(
          [&](const CUgraph_st& graph) { return graph.streams[0]->context == context; }))
    return refused;
  std::vector<Mark> marks;
  {
    const std::scoped_lock lock(streams->mutex);
    for (CUstream_st& stream : streams->all) {
      if (stream.context == context) marks.push_back(stream.mark());
    }
  }
  for (const Mark& mark : marks) await_on_host(mark);
  return CUDA_SUCCESS;
}

CUresult simulator::enqueue(CUstream stream, Work work) {
  RESOLVE(stream);
  if (stream->context != current_context()) return CUDA_ERROR_INVALID_HANDLE;
  stream->capture != nullptr ? stream->capture->works.push_back(std::move(work))
                             : stream->post(std::move(work));
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* phStream, unsigned /*Flags*/) {
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  const std::scoped_lock lock(streams->mutex);
  return *phStream = &streams->all.emplace_back(current_context()), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
  if (resolve(hStream) != hStream || hStream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  hStream->mark().wait();
  const std::scoped_lock lock(streams->mutex);
  return streams->all.remove_if([&](const CUstream_st& stream) { return &stream == hStream; }),
         CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream) {
  REQUIRE_NO_CAPTURE();
  RESOLVE(hStream);
  return await_on_host(hStream->mark()), CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream /*hStream*/) {
  REQUIRE_NO_CAPTURE();
  return current_context()->crashed ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  RESOLVE(hStream);
  *captureStatus =
      hStream->capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo_v3(CUstream hStream, CUstreamCaptureStatus* captureStatus_out,
                                   cuuint64_t* id_out, CUgraph* graph_out,
                                   const CUgraphNode** /*dependencies_out*/,
                                   const CUgraphEdgeData** /*edgeData_out*/,
                                   size_t* /*numDependencies_out*/) {
  RESOLVE(hStream);
  if (hStream->capture != nullptr)
    std::tie(*id_out, *graph_out) = std::pair(hStream->capture->id, hStream->capture);
  return cuStreamIsCapturing(hStream, captureStatus_out);
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void* userData) {
  return enqueue(hStream, [=] { fn(userData); });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* phEvent, unsigned /*Flags*/) {
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return *phEvent = new CUevent_st{current_context()}, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) { return delete hEvent, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  RESOLVE(hStream);
  const std::scoped_lock lock(hEvent->mutex);
  hEvent->graph = hStream->capture;
  if (hStream->capture == nullptr) hEvent->reached = hStream->mark();
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent) {
  const std::scoped_lock lock(hEvent->mutex);
  if (hEvent->graph != nullptr) return CUDA_ERROR_CAPTURED_EVENT;
  REQUIRE_NO_CAPTURE();
  if (hEvent->context->crashed) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (!hEvent->reached.valid()) return CUDA_SUCCESS;
  if (hEvent->reached.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
    return CUDA_ERROR_NOT_READY;
  return await_on_host(hEvent->reached), CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent hEvent) {
  const CUresult result = cuEventQuery(hEvent);
  if (result != CUDA_ERROR_NOT_READY) return result;
  const Mark reached = (std::scoped_lock(hEvent->mutex), Mark(hEvent->reached));
  return await_on_host(reached), CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned /*Flags*/) {
  RESOLVE(hStream);
  const std::scoped_lock lock(hEvent->mutex);
  if (hEvent->graph != nullptr) {
    (std::scoped_lock(streams->mutex), hEvent->graph->streams.push_back(hStream));
    return hStream->capture = hEvent->graph, CUDA_SUCCESS;
  }
  if (!hEvent->reached.valid()) return CUDA_SUCCESS;
  if (hStream->capture != nullptr) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  return hStream->post([reached = hEvent->reached] { stream_clock().join(reached.get()); }),
         CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  if (resolve(hStream) != hStream || hStream == nullptr)
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const std::scoped_lock lock(streams->mutex);
  hStream->capture = streams->captures.emplace_back(new CUgraph_st{{}, {hStream}, mode});
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  const std::scoped_lock lock(streams->mutex);
  *phGraph = hStream->capture;
  streams->captures.remove(*phGraph);
  for (CUstream stream : (*phGraph)->streams) stream->capture = nullptr;
  if (!(*phGraph)->invalidated) return CUDA_SUCCESS;
  return delete std::exchange(*phGraph, nullptr), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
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
  *phGraphExec = new CUgraphExec_st{hGraph->works};
  return (*phGraphExec)->works.emplace_back([held = hGraph->objects] {}), CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
  RESOLVE(hStream);
  for (const Work& work : hGraphExec->works) hStream->post(work);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph) { return delete hGraph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) { return delete hGraphExec, CUDA_SUCCESS; }
