// Streams are threads. A graph is the captured work, in the order issued. The null stream is one
// more stream of its context: unlike the real one, it does not wait for the others.
#include <pthread.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "driver.hpp"

using namespace simulator;
using Work = std::function<void()>;

struct CUgraph_st {
  std::vector<Work> works;
  std::vector<CUstream> streams;
};

struct CUgraphExec_st {
  std::vector<Work> works;
};

struct CUevent_st {
  CUcontext context;
  std::mutex mutex = {};
  std::shared_future<void> reached = {};
  CUgraph graph = nullptr;
};

struct CUstream_st {
  explicit CUstream_st(CUcontext owner) : context(owner), thread([this] { serve(); }) {}
  ~CUstream_st() { post(nullptr); }

  void post(Work work) {
    const std::scoped_lock lock(mutex);
    works.push_back(std::move(work));
    posted.notify_one();
  }

  std::shared_future<void> mark() {
    const auto promise = std::make_shared<std::promise<void>>();
    std::shared_future<void> reached = promise->get_future();
    post([promise] { promise->set_value(); });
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
  Streams* inherited = nullptr;  // so that it does not look leaked
};

// Never destroyed, because a stream's thread may be blocked for ever. A forked child has none of
// the threads, so it starts afresh.
Streams* streams = [] {
  pthread_atfork(nullptr, nullptr, [] { streams = new Streams{{}, {}, {}, streams}; });
  return new Streams();
}();
thread_local bool capturing = false;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// Null if it means the default stream, and the thread has no context.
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

bool may_query() { return !capturing || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED; }

}  // namespace

#define RESOLVE(stream)       \
  (stream) = resolve(stream); \
  if ((stream) == nullptr) return CUDA_ERROR_INVALID_CONTEXT

bool simulator::is_capturing() { return capturing; }

void simulator::synchronize(CUcontext context) {
  std::vector<std::shared_future<void>> marks;
  {
    const std::scoped_lock lock(streams->mutex);
    for (CUstream_st& stream : streams->all) {
      if (stream.context == context) marks.push_back(stream.mark());
    }
  }
  for (const auto& mark : marks) mark.wait();
}

CUresult simulator::enqueue(CUstream stream, Work work) {
  RESOLVE(stream);
  if (stream->context != current_context()) return CUDA_ERROR_INVALID_HANDLE;
  stream->capture != nullptr ? stream->capture->works.push_back(std::move(work))
                             : stream->post(std::move(work));
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* phStream, unsigned /*Flags*/) {
  REQUIRE_IDLE_CONTEXT();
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
  REQUIRE_IDLE_CONTEXT();
  RESOLVE(hStream);
  return hStream->mark().wait(), CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream /*hStream*/) {
  if (!may_query()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return current_context()->crashed ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  RESOLVE(hStream);
  *captureStatus =
      hStream->capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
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
  if (!may_query()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (hEvent->context->crashed) return CUDA_ERROR_ILLEGAL_ADDRESS;
  const bool pending =
      hEvent->reached.valid() &&
      hEvent->reached.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  return pending ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned /*Flags*/) {
  RESOLVE(hStream);
  const std::scoped_lock lock(hEvent->mutex);
  if (hEvent->graph != nullptr) {
    hEvent->graph->streams.push_back(hStream);
    return hStream->capture = hEvent->graph, CUDA_SUCCESS;
  }
  if (!hEvent->reached.valid()) return CUDA_SUCCESS;
  if (hStream->capture != nullptr) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  return hStream->post([reached = hEvent->reached] { reached.wait(); }), CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode /*mode*/) {
  if (resolve(hStream) != hStream || hStream == nullptr)
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  capturing = true;
  return hStream->capture = new CUgraph_st{{}, {hStream}}, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  capturing = false;
  *phGraph = hStream->capture;
  for (CUstream stream : (*phGraph)->streams) stream->capture = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* phGraphExec, CUgraph hGraph,
                            unsigned long long /*flags*/) {
  return *phGraphExec = new CUgraphExec_st{hGraph->works}, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
  RESOLVE(hStream);
  for (const Work& work : hGraphExec->works) hStream->post(work);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph) { return delete hGraph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) { return delete hGraphExec, CUDA_SUCCESS; }
