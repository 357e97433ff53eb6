// Set-ups that meet at the same store or id pair up in the order of arrival. So a rank that has
// started several, without waiting for each, must arrive in the order that it started them.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>

#include "core/backoff.hpp"
#include "core/wait.hpp"
#include "os/shared_by_id.hpp"

namespace unisono::internal {

// One set-up's place in the queue of a rank and a venue.
class Place {
 public:
  Place(const std::string& venue, int rank)
      : rank_(rank), queue_(shared_by_id<Queue>(digest(venue + '\n' + std::to_string(rank)), [] {
          return std::make_shared<Queue>();
        })) {
    const std::scoped_lock lock(queue_->mutex);
    queue_->places.push_back(this);
  }
  Place(const Place&) = delete;
  Place& operator=(const Place&) = delete;
  ~Place() {
    const std::scoped_lock lock(queue_->mutex);
    queue_->places.remove(this);
  }

  void await_turn(const Options& options, Millis timeout) const {
    const Deadline deadline(timeout);
    for (Backoff backoff; !is_first(); backoff.pause()) {
      if (is_interrupted(options)) throw interruption(rank_);
      if (deadline.expired())
        throw Error(Code::timeout, "connect: an earlier set-up of this group has not ended");
    }
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::list<const Place*> places;
  };

  bool is_first() const {
    const std::scoped_lock lock(queue_->mutex);
    return queue_->places.front() == this;
  }

  int rank_;
  std::shared_ptr<Queue> queue_;
};

}  // namespace unisono::internal
