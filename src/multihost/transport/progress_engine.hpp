// Shares one rank's Transport among the threads that wait on it. A background thread drives the
// transport, and so replies to peers, while the rank is outside the library.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "multihost/transport/remote_channel.hpp"

namespace unisono::internal {

// Thread-safe.
class ProgressEngine : private Transport::Observer {
 public:
  // All methods of a Handler are called with the transport locked.
  class Handler : public Transport::Observer {
   public:
    // Called about every 10 ms.
    virtual void run_periodic_work() = 0;

   protected:
    ~Handler() = default;
  };

  ProgressEngine(Member& member, std::unique_ptr<Transport> transport);
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  ~ProgressEngine() { stop(); }

  // Starts the background thread. `handler` gets every control message except those of a
  // RemoteChannel.
  void start(Handler& handler);
  void stop();

  template <class Body>
  auto with_transport(const Body& body) {
    const std::scoped_lock lock(mutex_);
    return body(*transport_);
  }
  // For callers that already hold the transport's lock, such as the handler.
  Transport& locked_transport() { return *transport_; }

  // These three implement the RemoteRanks methods of the same names.
  Channel& channel_to(int rank);
  void progress();
  void add_sleepers(int count);
  bool has_sleepers() const { return sleepers_ != 0; }

 private:
  void on_message(Route from, ConstBytes message) override;
  void on_end(Route route, Ending ending) override;
  bool is_gone(int rank) const override { return handler_->is_gone(rank); }
  RemoteChannel& locked_channel(int rank);
  void fail_with(const Error& cause);
  bool advance();
  void serve();
  void wake() const;

  Member& member_;
  Handler* handler_ = nullptr;
  std::mutex mutex_;
  std::unique_ptr<Transport> transport_;
  std::map<int, RemoteChannel> channels_;
  // Whether a waiting thread has called progress() since the background thread last checked.
  bool was_driven_ = false;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> closing_{false};
  Fd wake_fd_;
  std::thread thread_;
};

}  // namespace unisono::internal
