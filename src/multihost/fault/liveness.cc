#include "multihost/fault/liveness.hpp"

#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "net/socket.hpp"

namespace unisono::internal {
namespace {

// A forked child closes them. It never destroys the objects that it inherits.
class Listeners {
 public:
  static Listeners& get() {
    static auto* const listeners = new Listeners();
    return *listeners;
  }

  std::mutex mutex;
  std::set<int> descriptors;

 private:
  Listeners() {
    const auto in_child = [] {
      for (const int descriptor : get().descriptors) close(descriptor);
      get().descriptors.clear();
      get().mutex.unlock();
    };
    if (const int status =
            pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); }, in_child);
        status != 0)
      throw os_error("cannot watch for forks", status);
  }
};

}  // namespace

LivenessListener::LivenessListener(const Interface& interface) : address_{interface.number, 0} {
  const std::scoped_lock lock(Listeners::get().mutex);
  listener_ = listen_on(address_);
  Listeners::get().descriptors.insert(listener_.get());
}

LivenessListener::~LivenessListener() {
  caught([&] {
    const char farewell = 0;
    for (size_t told = 0; told < kMostStrangers; ++told) {
      const Fd watcher = accept_client(listener_);
      if (!watcher) break;
      send(watcher.get(), &farewell, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
    }
  });
  const std::scoped_lock lock(Listeners::get().mutex);
  Listeners::get().descriptors.erase(listener_.get());
  listener_ = {};
}

LivenessProbe::LivenessProbe(const std::string& address, Presence refused) {
  std::string why;
  socket_ = connect_to(Address::parse(address), Deadline(Millis(100)), why);
  if (!socket_) news_ = tells_of_refusal(why) ? refused : Presence::absent;
}

Presence LivenessProbe::news() {
  if (news_ != Presence::joined) return news_;
  char farewell = 0;
  const ssize_t length = recv(socket_.get(), &farewell, 1, MSG_DONTWAIT);
  if (length == 1) news_ = Presence::left;
  if (length == 0 || (length < 0 && errno == ECONNRESET)) news_ = Presence::dead;
  return news_;
}

}  // namespace unisono::internal
