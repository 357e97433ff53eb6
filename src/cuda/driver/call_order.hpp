// Keeps one rank's calls in the order issued, on whatever streams and in whatever graphs.
//
// Each call waits for one event, and then records it. A graph does that once, with a node before
// its first call and one after its last, so a replay takes its place in the order as it is
// launched. Within a graph, calls are ordered by edges, which cost nothing.
#pragma once

#include <optional>
#include <set>

#include "core/function_ref.hpp"
#include "cuda/driver/driver.hpp"

namespace unisono::internal {

bool is_capturing(CUstream stream);

// For one thread at a time, with the device's context current.
class CallOrder {
 public:
  explicit CallOrder(const Device& device);

  // The library cannot tell when a graph's replays end, so each graph gets a share of what they
  // use.
  void keep_with_graphs(std::shared_ptr<void> owned) { kept_.push_back(std::move(owned)); }

  void run(CUstream stream, FunctionRef<void()> enqueue);
  // Waits for every call, and for every replay that has been launched.
  void synchronize() const { UNISONO_CUDA(cuEventSynchronize, last_call_); }

 private:
  struct Capture {
    cuuint64_t id;
    CUgraphNode record = nullptr;
    std::set<CUgraphNode> before_record = {};
  };

  void run_captured(CUstream stream, FunctionRef<void()> enqueue);

  std::shared_ptr<Resources> events_;
  std::vector<std::shared_ptr<void>> kept_;
  CUevent last_call_ = nullptr;
  CUevent last_captured_ = nullptr;
  std::optional<Capture> capture_;  // the latest
};

}  // namespace unisono::internal
