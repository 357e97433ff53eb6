// Runs a rank's set-ups in the order in which the rank started them.
//
// When several groups are set up through the same store or clique id, ranks are matched in order of
// arrival. So a rank that starts several set-ups without waiting for each must not let a later one
// overtake an earlier one.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>

#include "core/wait.hpp"
#include "os/shared_by_id.hpp"

namespace unisono::internal {

// One set-up's place in a queue. The process has one queue for each pair of a rank and a rendezvous
// name, which identifies a store or a clique id.
class SetUpTurn {
 public:
  SetUpTurn(const std::string& rendezvous, int rank)
      : rank_(rank),
        queue_(shared_by_id<Queue>(digest(rendezvous + '\n' + std::to_string(rank)),
                                   [] { return std::make_shared<Queue>(); })) {
    const std::scoped_lock lock(queue_->mutex);
    queue_->turns.push_back(this);
  }
  SetUpTurn(const SetUpTurn&) = delete;
  SetUpTurn& operator=(const SetUpTurn&) = delete;
  ~SetUpTurn() {
    const std::scoped_lock lock(queue_->mutex);
    queue_->turns.remove(this);
  }

  // Returns once this rank's earlier set-ups with the same rendezvous name have all ended.
  void wait(const Options& options, Millis timeout) const {
    SupervisedWait(rank_, timeout, options)
        .poll_until([&] { return is_first(); },
                    [] { return Absence{"connect", {}, "", "an earlier set-up of this group"}; });
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::list<const SetUpTurn*> turns;
  };

  bool is_first() const {
    const std::scoped_lock lock(queue_->mutex);
    return queue_->turns.front() == this;
  }

  int rank_;
  std::shared_ptr<Queue> queue_;
};

}  // namespace unisono::internal
