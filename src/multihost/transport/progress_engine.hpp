// One rank's Transport, shared by the threads that wait on it, with a thread that answers for the
// rank while it is elsewhere.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "multihost/transport/remote_channel.hpp"

namespace unisono::internal {

// Thread-safe.
class ProgressEngine : private Transport::Listener {
 public:
  // It is called with the transport locked.
  class Handler : public Transport::Listener {
   public:
    // About every 10 ms.
    virtual void run_periodic_work(Transport& transport) = 0;

   protected:
    ~Handler() = default;
  };

  ProgressEngine(Member& member, std::unique_ptr<Transport> transport);
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  ~ProgressEngine() { stop(); }

  // The handler gets all notes but those of routes and of delivery.
  void start(Handler& handler);
  void stop();

  template <class Body>
  auto with_transport(const Body& body) {
    const std::scoped_lock lock(mutex_);
    return body(*transport_);
  }
  // For the handler.
  Transport& locked_transport() { return *transport_; }
  // How many `delivered` notes `rank` has sent. With the transport locked.
  uint64_t deliveries_to(int rank) { return deliveries_[rank]; }

  // As in RemoteRanks.
  Channel& channel_to(int rank);
  void progress();
  void add_sleepers(int count);

 private:
  void hear(int from, ConstBytes note) override;
  void lose(int rank) override { handler_->lose(rank); }
  RemoteChannel& locked_channel(int rank);
  bool advance();
  void serve();
  void wake() const;

  Member& member_;
  Handler* handler_ = nullptr;
  std::mutex mutex_;
  std::unique_ptr<Transport> transport_;
  std::map<int, RemoteChannel> channels_;
  std::map<int, uint64_t> deliveries_;
  bool was_driven_ = false;  // by a waiting thread, since ours last looked
  std::atomic<int> sleepers_{0};
  std::atomic<bool> closing_{false};
  Fd alarm_;
  std::thread thread_;
};

}  // namespace unisono::internal
