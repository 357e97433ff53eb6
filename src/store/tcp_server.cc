// One thread serves all clients, and waits for none of them.
#include <sys/eventfd.h>

#include <algorithm>
#include <list>
#include <map>
#include <vector>

#include <unisono/store.hpp>

#include "core/backoff.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "net/address.hpp"
#include "net/frame.hpp"
#include "net/socket.hpp"
#include "os/process.hpp"
#include "store/entry.hpp"

namespace unisono {
namespace internal {
namespace {

std::span<const unsigned char> bytes_of(const std::string& text) {
  return {reinterpret_cast<const unsigned char*>(text.data()), text.size()};
}

}  // namespace

class StoreService {
 public:
  StoreService(Fd listener, std::string token)
      : listener_(std::move(listener)), token_(std::move(token)) {}

  // Waits for something to do and does it. False once `stop` is readable.
  bool turn(const Fd& stop) {
    std::vector<pollfd> watched{{stop.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
    Millis longest = std::chrono::minutes(1);
    for (const Client& client : clients_) {
      const short events = client.stream.has_queued() ? POLLOUT : POLLIN;
      watched.push_back({client.stream.socket().get(), events, 0});
      if (client.wish) longest = client.wish->deadline.left(longest);
    }
    poll_for(watched, longest);
    if (watched[0].revents != 0) return false;

    auto event = watched.begin() + 2;
    for (Client& client : clients_) {
      if ((event++)->revents != 0) serve(client);
    }
    for (Client& client : clients_) grant_wish(client);
    clients_.remove_if([](const Client& client) { return client.done || client.stream.broken(); });
    if (watched[1].revents != 0) admit();
    return true;
  }

 private:
  // A `get` that waits for its key.
  struct Wish {
    std::string key;
    Deadline deadline;
  };

  struct Client {
    FrameStream stream;
    bool trusted = false;
    bool served = false;
    bool done = false;
    std::optional<Wish> wish = {};
  };

  void admit() {
    Fd socket;
    if (const auto shortage = caught([&] { socket = accept_client(listener_); })) {
      // Make room at the cost of an idle client, which connects again when it needs to.
      const auto idle = std::ranges::find_if(clients_, [](const Client& client) {
        return client.trusted && client.served && !client.wish && !client.stream.has_queued();
      });
      if (idle == clients_.end()) throw Error(*shortage);
      clients_.erase(idle);
    }
    if (!socket) return;
    disable_nagle(socket);
    if (std::cmp_greater_equal(std::ranges::count(clients_, false, &Client::trusted),
                               kMostStrangers)) {
      clients_.erase(std::ranges::find(clients_, false, &Client::trusted));
    }
    clients_.push_back({FrameStream(std::move(socket))});
  }

  void serve(Client& client) {
    if (client.stream.has_queued()) return client.stream.flush();
    auto frame = client.stream.receive(client.trusted ? Store::max_value_bytes : 0);
    if (!frame) return;
    client.served = client.trusted;
    if (!client.trusted) {
      client.trusted =
          frame->kind == Frame::Kind::hello && same_secret(bytes_of(frame->key), bytes_of(token_));
      client.done = !client.trusted;
      reply(client, {client.trusted ? Frame::Kind::done : Frame::Kind::denied});
    } else if (frame->kind == Frame::Kind::set) {
      entries_[frame->key] = std::move(frame->value);
      reply(client, {Frame::Kind::done});
    } else if (frame->kind == Frame::Kind::get) {
      client.wish = Wish{std::move(frame->key), Deadline(Millis(frame->wait_millis))};
    } else {
      client.done = true;
    }
  }

  void grant_wish(Client& client) {
    if (!client.wish) return;
    if (const auto found = entries_.find(client.wish->key); found != entries_.end()) {
      reply(client, {.kind = Frame::Kind::done, .value = found->second});
    } else if (client.wish->deadline.expired()) {
      reply(client, {Frame::Kind::missing});
    }
  }

  static void reply(Client& client, const Frame& frame) {
    client.wish.reset();
    client.stream.queue(frame);
    client.stream.flush();
  }

  Fd listener_;
  std::string token_;
  std::list<Client> clients_;
  std::map<std::string, std::string> entries_;
};

}  // namespace internal

class TcpStoreServer::Impl {
 public:
  Impl(internal::Address where, std::string secret)
      : token(std::move(secret)),
        service_(internal::listen_on(where), token),
        stop_(eventfd(0, EFD_CLOEXEC)) {
    if (!stop_) throw internal::os_error("cannot create an eventfd");
    address = where.to_string();
    thread_ = internal::start_thread("unisono-store", [this] { serve(); });
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }

  std::string address;
  std::string token;
  internal::ForkGuard guard;

 private:
  void serve() {
    internal::Backoff backoff;
    for (bool running = true; running;) {
      // Out of descriptors or memory: clients retry, and some may have left by then.
      if (internal::caught([&] { running = service_.turn(stop_); })) backoff.pause();
    }
  }

  internal::StoreService service_;
  internal::Fd stop_;
  std::thread thread_;
};

TcpStoreServer::TcpStoreServer(std::string_view address, std::string token) {
  if (token.empty()) token = internal::to_hex(internal::random_token());
  internal::check_token(token);
  impl_ = std::make_unique<Impl>(internal::Address::parse(address), std::move(token));
}

TcpStoreServer::~TcpStoreServer() {
  if (impl_->guard.inherited()) internal::abandon(impl_);
}

const std::string& TcpStoreServer::address() const noexcept { return impl_->address; }
const std::string& TcpStoreServer::token() const noexcept { return impl_->token; }

}  // namespace unisono
