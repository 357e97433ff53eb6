// Streams are threads. A graph is the captured work, in the order issued.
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
  std::shared_future<void> reached;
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

std::mutex streams_mutex;
std::list<CUstream_st> streams;
thread_local bool capturing = false;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

}  // namespace

bool simulator::is_capturing() { return capturing; }

void simulator::synchronize(CUcontext context) {
  std::vector<std::shared_future<void>> marks;
  {
    const std::scoped_lock lock(streams_mutex);
    for (CUstream_st& stream : streams) {
      if (stream.context == context) marks.push_back(stream.mark());
    }
  }
  for (const auto& mark : marks) mark.wait();
}

CUresult simulator::enqueue(CUstream stream, Work work) {
  if (stream == nullptr || stream->context != current_context()) return CUDA_ERROR_INVALID_HANDLE;
  stream->capture != nullptr ? stream->capture->works.push_back(std::move(work))
                             : stream->post(std::move(work));
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* phStream, unsigned /*Flags*/) {
  REQUIRE_IDLE_CONTEXT();
  const std::scoped_lock lock(streams_mutex);
  return *phStream = &streams.emplace_back(current_context()), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
  hStream->mark().wait();
  const std::scoped_lock lock(streams_mutex);
  return streams.remove_if([&](const CUstream_st& stream) { return &stream == hStream; }),
         CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream) {
  REQUIRE_IDLE_CONTEXT();
  return hStream->mark().wait(), CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream /*hStream*/) {
  if (capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return current_context()->crashed ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* phEvent, unsigned /*Flags*/) {
  REQUIRE_IDLE_CONTEXT();
  return *phEvent = new CUevent_st(), CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) { return delete hEvent, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  hEvent->graph = hStream->capture;
  if (hStream->capture == nullptr) hEvent->reached = hStream->mark();
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned /*Flags*/) {
  if (hEvent->graph != nullptr) {
    hEvent->graph->streams.push_back(hStream);
    return hStream->capture = hEvent->graph, CUDA_SUCCESS;
  }
  if (!hEvent->reached.valid()) return CUDA_SUCCESS;
  if (hStream->capture != nullptr) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  return hStream->post([reached = hEvent->reached] { reached.wait(); }), CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode /*mode*/) {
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
  for (const Work& work : hGraphExec->works) hStream->post(work);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph) { return delete hGraph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) { return delete hGraphExec, CUDA_SUCCESS; }
