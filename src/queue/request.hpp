// One call that does not block: what it is to do, and how it has ended. A Future is a handle on it.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "queue/runner.hpp"

namespace unisono::internal {

class Queue;

using Callback = std::function<void(const Error*)>;

// A Queue keeps requests for reuse, with the capacity of their lists.
struct Request final : Completion {
  enum class Kind : uint8_t {
    // These three run in the queue's order.
    planned,     // a collective without lists or a label
    collective,  // any other
    task,
    // These two are under way from the start.
    transfers,
    stream,
  };

  explicit Request(Queue& owner) : queue(owner) {}

  // Takes a copy of all that `given` refers to, but the buffers.
  void adopt(const Call& given, const Lists& given_lists);

  void complete(std::optional<Error> outcome) override;
  bool is_awaited() const override { return waiters != 0; }

  Queue& queue;
  Kind kind = Kind::task;
  std::string_view name;

  Call call{Collective::barrier};
  ListStorage lists;
  std::vector<int> targets;
  std::string label;
  std::vector<int64_t> dimensions;
  std::shared_ptr<const CustomOp> custom;
  std::optional<Error> refusal;
  std::function<void()> task;
  std::optional<Transfer> receive;  // if that is all, with its time-out in `call`
  bool only_receives = false;
  // Transfers with no time-out give no warning of their own, and may be left over at the end.
  bool is_standing = false;

  std::atomic<int> futures{0};
  std::atomic<int> waiters{0};  // on its transfers
  std::atomic<int> polls{0};
  std::atomic<bool> is_done{false};
  std::optional<Error> error;  // this and `source` never change once it is done
  int source = -1;

  // Guarded by the queue's lock.
  uint64_t ticket = 0;
  Request* next = nullptr;
  std::vector<Callback> callbacks;
  bool is_listed = false;
  bool has_started = false;
  bool is_observed = false;
  bool is_dropped = false;  // no Future is left
};

}  // namespace unisono::internal
