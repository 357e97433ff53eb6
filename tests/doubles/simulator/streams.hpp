// The simulated driver's streams, events and graphs, as its own files share them.
//
// For the race check, work is ordered after everything that its stream or the host has waited for.
// All host threads count as one.
#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "driver.hpp"
#include "ptx/ordering.hpp"

namespace simulator {

using Work = std::function<void()>;
using Mark = std::shared_future<ptx::Clock>;  // a point in a stream, and all that came before it

// Where a capture has got to: the nodes that the next one will depend on.
struct Frontier {
  CUgraph graph = nullptr;
  std::vector<CUgraphNode> nodes = {};
};

// Maps the default streams' handles to the current context's default stream, or to null if the
// thread has no context.
CUstream resolve(CUstream stream);

// Adds a node after the frontier, which then holds it alone.
CUgraphNode extend(Frontier& frontier);
// Makes `stream` a part of the capture, after all that `from` is after.
void join_capture(CUstream stream, const Frontier& from);
// Returns an error if a stream of `context` is capturing, and invalidates that capture.
CUresult invalidate_captures_in(CUcontext context);

}  // namespace simulator

#define RESOLVE(stream)                  \
  (stream) = simulator::resolve(stream); \
  if ((stream) == nullptr) return CUDA_ERROR_INVALID_CONTEXT

// It does one of the three.
struct CUgraphNode_st {
  size_t index;
  std::vector<size_t> after;
  simulator::Work work = nullptr;
  CUevent awaits = nullptr;
  CUevent records = nullptr;
};

struct CUevent_st {
  CUcontext context;
  std::mutex mutex = {};
  simulator::Mark reached = {};
  simulator::Frontier captured = {};
};

// A thread that runs work in order.
struct CUstream_st {
  explicit CUstream_st(CUcontext owner) : context(owner), thread([this] { serve(); }) {}
  ~CUstream_st() { push(nullptr); }

  void post(simulator::Work work);
  void push(simulator::Work work);
  void await(const simulator::Mark& mark);
  simulator::Mark mark();
  void serve();

  CUcontext context;
  simulator::Frontier capture;
  std::list<CUstream_st> branches;  // for the parallel parts of the graphs that it launches
  std::mutex mutex;
  std::condition_variable posted;
  std::deque<simulator::Work> works;
  std::jthread thread;
};
