// One rank's Link, shared by the threads that wait on it, with a thread that answers for the rank
// while it is elsewhere.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "multihost/transport/remote_channel.hpp"

namespace unisono::internal {

// Thread-safe.
class Port : private Link::Listener {
 public:
  // It is called with the link locked.
  class Handler : public Link::Listener {
   public:
    // About every 10 ms.
    virtual void do_chores(Link& link) = 0;

   protected:
    ~Handler() = default;
  };

  Port(Member& member, std::unique_ptr<Link> link);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() { stop(); }

  // The handler gets all notes but those of routes and of delivery.
  void start(Handler& handler);
  void stop();

  template <class Body>
  auto with_link(const Body& body) {
    const std::scoped_lock lock(mutex_);
    return body(*link_);
  }
  // For the handler.
  Link& locked_link() { return *link_; }
  // How many `delivered` notes `rank` has sent. With the link locked.
  uint64_t deliveries_to(int rank) { return deliveries_[rank]; }

  // As in Outside.
  Route& route_to(int rank);
  void progress();
  void add_sleepers(int count);

 private:
  void hear(int from, ConstBytes note) override;
  void lose(int rank) override { handler_->lose(rank); }
  FarRoute& locked_route(int rank);
  bool advance();
  void serve();
  void wake() const;

  Member& member_;
  Handler* handler_ = nullptr;
  std::mutex mutex_;
  std::unique_ptr<Link> link_;
  std::map<int, FarRoute> routes_;
  std::map<int, uint64_t> deliveries_;
  bool was_driven_ = false;  // by a waiting thread, since ours last looked
  std::atomic<int> sleepers_{0};
  std::atomic<bool> closing_{false};
  Fd alarm_;
  std::thread thread_;
};

}  // namespace unisono::internal
