// The server side of every protocol of frames: the TCP store, the bootstrap root and the Paxos
// acceptor. One thread serves all clients, and never blocks on any of them. The handler sees only
// those that the Door has let in.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "net/door.hpp"
#include "net/frame.hpp"

namespace unisono::internal {

// Identifies one connection. Ids are never reused.
using ClientId = uint64_t;

// For one thread at a time.
class Listener {
 public:
  // The protocol on top of a Listener. A handler may call the Listener's send() and close().
  class Handler {
   public:
    virtual void on_frame(ClientId client, Frame frame) = 0;
    virtual void on_close(ClientId /*client*/) {}
    // Whether the client would connect again if we closed it to free a descriptor.
    virtual bool may_drop(ClientId /*client*/) const { return false; }
    // Runs before each wait for events, and returns how long the wait may last.
    virtual Millis before_wait(Millis longest) { return longest; }

   protected:
    ~Handler() = default;
  };

  Listener(Handler& handler, size_t max_value_bytes)
      : handler_(handler), max_value_bytes_(max_value_bytes) {}

  void listen(Fd socket, const Credentials& credentials) {
    door_.listen(std::move(socket), credentials);
  }
  // Closes the listening sockets, and keeps the clients.
  void stop_listening() { door_.close(); }

  // Waits up to `longest` for socket events, and handles them. Returns false at once if `stop` is
  // readable. Throws if the process is out of descriptors.
  bool poll(Millis longest, const Fd& stop = {});

  // send() and close() do nothing if the client has gone.
  void send(ClientId client, const Frame& frame);
  void close(ClientId client);
  // Closes the oldest idle clients that the handler may drop, until at most `most` clients remain
  // or none of them is idle. Not for use in on_frame() or on_close().
  void drop_idle_beyond(size_t most);

  // Nothing for a client on a Unix socket.
  std::optional<Address> address_of(ClientId client);
  // Whether the clients' hosts have all that was sent to them.
  bool has_delivered_all();

 private:
  struct Client {
    FrameStream stream;
    bool has_asked = false;
    bool is_closed = false;
  };

  void admit();
  void serve(ClientId id, Client& client);

  Handler& handler_;
  size_t max_value_bytes_;
  Door door_;
  std::map<ClientId, Client> clients_;
  ClientId next_id_ = 0;
};

// Polls a Listener on a background thread, until the ListenerThread is destroyed.
class ListenerThread {
 public:
  explicit ListenerThread(Listener& listener);
  ListenerThread(const ListenerThread&) = delete;
  ListenerThread& operator=(const ListenerThread&) = delete;
  ~ListenerThread();

 private:
  Fd stop_;
  std::thread thread_;
};

// A listener with its thread, for a protocol in which each message gets one reply at once.
class ReplyServer final : private Listener::Handler {
 public:
  using Answer = std::function<std::string(std::string_view request)>;

  ReplyServer(std::vector<Fd> sockets, const Credentials& credentials, size_t max_value_bytes,
              Answer answer);

 private:
  void on_frame(ClientId client, Frame frame) override;
  bool may_drop(ClientId /*client*/) const override { return true; }

  Answer answer_;
  Listener listener_;
  std::optional<ListenerThread> thread_;
};

}  // namespace unisono::internal
