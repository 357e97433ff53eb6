// The simulated driver's streams and events. The null stream is one more stream of its context:
// unlike the real one, it does not wait for the others.
#include "streams.hpp"

#include <pthread.h>

#include <array>
#include <utility>

using namespace simulator;

namespace {

std::mutex host_mutex;
auto& host_clock = *new ptx::Clock();

void await_on_host(const Mark& mark) {
  const ptx::Clock& reached = mark.get();
  const std::scoped_lock lock(host_mutex);
  host_clock.join(reached);
}

ptx::Clock& stream_clock() { return ptx::StreamOrder::of_this_thread().clock; }

struct Streams {
  std::mutex mutex;
  std::list<CUstream_st> all;
  std::array<CUstream, kDevices> defaults{};
  Streams* inherited = nullptr;  // the parent process's, kept so that they do not look leaked
};

// Never destroyed, because a stream's thread may be blocked for ever. A forked child has none of
// the threads, so it starts afresh.
Streams* streams = [] {
  pthread_atfork(nullptr, nullptr, [] { streams = new Streams{{}, {}, {}, streams}; });
  return new Streams();
}();

}  // namespace

void CUstream_st::post(Work work) {
  push([before = (std::scoped_lock(host_mutex), ptx::Clock(host_clock)), work = std::move(work)] {
    stream_clock().join(before);
    work();
  });
}

void CUstream_st::push(Work work) {
  const std::scoped_lock lock(mutex);
  works.push_back(std::move(work));
  posted.notify_one();
}

void CUstream_st::await(const Mark& mark) {
  post([mark] { stream_clock().join(mark.get()); });
}

Mark CUstream_st::mark() {
  const auto promise = std::make_shared<std::promise<ptx::Clock>>();
  Mark reached = promise->get_future();
  post([promise] { promise->set_value(stream_clock()); });
  return reached;
}

void CUstream_st::serve() {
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

CUstream simulator::resolve(CUstream stream) {
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
    return stream;
  CUcontext context = current_context();
  if (context == nullptr) return nullptr;
  const std::scoped_lock lock(streams->mutex);
  CUstream& known = streams->defaults.at(context->device);
  if (known == nullptr) known = &streams->all.emplace_back(context);
  return known;
}

void simulator::await_device() {
  std::vector<Mark> marks;
  {
    const std::scoped_lock lock(streams->mutex);
    for (CUstream_st& stream : streams->all) {
      if (stream.context == current_context()) marks.push_back(stream.mark());
    }
  }
  for (const Mark& mark : marks) await_on_host(mark);
}

void simulator::block_if_driver_does() {
  while (current_context()->running != 0 && has_defect("blocking_driver"))
    std::this_thread::sleep_for(std::chrono::microseconds(200));
}

// Synchronising the context would wait for any stream that is capturing, so no capture mode allows
// it.
CUresult cuCtxSynchronize() {
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (const CUresult refused = invalidate_captures_in(current_context())) return refused;
  return await_device(), CUDA_SUCCESS;
}

CUresult simulator::enqueue(CUstream stream, Work work) {
  RESOLVE(stream);
  if (stream->context != current_context()) return CUDA_ERROR_INVALID_HANDLE;
  Work counted = [context = stream->context, work = std::move(work)] {
    ++context->running;
    work();
    --context->running;
  };
  if (stream->capture.graph == nullptr) return stream->post(std::move(counted)), CUDA_SUCCESS;
  return extend(stream->capture)->work = std::move(counted), CUDA_SUCCESS;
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

CUresult cuStreamGetCtx(CUstream hStream, CUcontext* pctx) {
  RESOLVE(hStream);
  return *pctx = hStream->context, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream) {
  REQUIRE_NO_CAPTURE();
  RESOLVE(hStream);
  return await_on_host(hStream->mark()), CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream hStream) {
  REQUIRE_NO_CAPTURE();
  RESOLVE(hStream);
  if (hStream->context->crashed) return CUDA_ERROR_ILLEGAL_ADDRESS;
  // An idle stream's thread reaches a mark at once, unless the machine is very busy.
  const Mark mark = hStream->mark();
  if (mark.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready)
    return CUDA_ERROR_NOT_READY;
  return await_on_host(mark), CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void* userData) {
  return enqueue(hStream, [=] { fn(userData); });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value,
                              unsigned /*flags*/) {
  return enqueue(stream, [=] { std::atomic_ref(*reinterpret_cast<uint32_t*>(addr)) = value; });
}

CUresult cuEventCreate(CUevent* phEvent, unsigned /*Flags*/) {
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return *phEvent = new CUevent_st{current_context()}, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) { return delete hEvent, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  RESOLVE(hStream);
  if (hEvent->context != hStream->context) return CUDA_ERROR_INVALID_HANDLE;
  const std::scoped_lock lock(hEvent->mutex);
  hEvent->captured = hStream->capture;
  if (hStream->capture.graph == nullptr) hEvent->reached = hStream->mark();
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent) {
  if (std::scoped_lock(hEvent->mutex), hEvent->captured.graph != nullptr)
    return CUDA_ERROR_CAPTURED_EVENT;
  REQUIRE_NO_CAPTURE();
  const std::scoped_lock lock(hEvent->mutex);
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

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
  RESOLVE(hStream);
  const bool is_capturing = hStream->capture.graph != nullptr;
  if (Flags == CU_EVENT_WAIT_EXTERNAL) {
    if (!is_capturing) return CUDA_ERROR_ILLEGAL_STATE;
    return extend(hStream->capture)->awaits = hEvent, CUDA_SUCCESS;
  }
  const std::scoped_lock lock(hEvent->mutex);
  if (hEvent->captured.graph != nullptr) {
    if (is_capturing && hStream->capture.graph != hEvent->captured.graph)
      return CUDA_ERROR_STREAM_CAPTURE_MERGE;
    return join_capture(hStream, hEvent->captured), CUDA_SUCCESS;
  }
  if (!hEvent->reached.valid()) return CUDA_SUCCESS;
  if (is_capturing) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  return hStream->await(hEvent->reached), CUDA_SUCCESS;
}
