// The server of tcp_store().
#include <sys/resource.h>

#include <map>

#include <unisono/store.hpp>

#include "core/text.hpp"
#include "net/listener.hpp"
#include "os/process.hpp"
#include "store/common.hpp"

namespace unisono {

using namespace internal;

namespace {

// A quarter of the process's descriptors, but no more than one thread can poll quickly.
size_t connections_to_afford() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<size_t>(limit.rlim_cur / 4, 1, 1024);
}

}  // namespace

class TcpStoreServer::Impl final : private Listener::Handler {
 public:
  Impl(Address where, std::string secret)
      : token(std::move(secret)), listener_(*this, Store::max_value_bytes) {
    const Credentials credentials = store_credentials(token);
    for (Fd& socket : listen_on(where)) listener_.listen(std::move(socket), credentials);
    address = where.to_string();
    thread_.emplace(listener_);
  }

  std::string address;
  std::string token;
  ForkGuard guard;

 private:
  struct PendingGet {
    std::string key;
    Deadline deadline;
  };

  void on_frame(ClientId client, Frame frame) override {
    if (frame.kind == Frame::Kind::set) {
      entries_[frame.key] = std::move(frame.value);
      listener_.send(client, {Frame::Kind::reply});
    } else if (frame.kind == Frame::Kind::get) {
      pending_.insert_or_assign(client, PendingGet{frame.key, Deadline(Millis(frame.argument))});
    } else {
      listener_.close(client);
    }
  }

  void on_close(ClientId client) override { pending_.erase(client); }
  bool may_drop(ClientId client) const override { return !pending_.contains(client); }

  // Answers each get whose key has appeared, or whose time is up.
  //
  // A large job must not cost the server a connection for each rank. Beyond some number, it ends
  // the oldest gets early and closes idle connections. Those clients connect and ask again.
  Millis before_wait(Millis longest) override {
    std::erase_if(pending_, [&](const auto& entry) {
      const auto& [client, get] = entry;
      if (const auto found = entries_.find(get.key); found != entries_.end()) {
        listener_.send(client, {.kind = Frame::Kind::reply, .value = found->second});
      } else if (get.deadline.expired()) {
        listener_.send(client, {Frame::Kind::missing});
      } else {
        longest = get.deadline.left(longest);
        return false;
      }
      return true;
    });
    while (pending_.size() > most_kept_open_)
      listener_.send(pending_.extract(pending_.begin()).key(), {Frame::Kind::missing});
    listener_.drop_idle_beyond(most_kept_open_);
    return longest;
  }

  size_t most_kept_open_ = connections_to_afford();
  std::map<std::string, std::string> entries_;
  std::map<ClientId, PendingGet> pending_;
  Listener listener_;
  std::optional<ListenerThread> thread_;
};

TcpStoreServer::TcpStoreServer(std::string_view address, std::string token) {
  if (token.empty()) token = to_hex(random_token());
  impl_ = std::make_unique<Impl>(Address::parse(address), std::move(token));
}

TcpStoreServer::~TcpStoreServer() {
  if (impl_->guard.inherited()) abandon(impl_);
}

const std::string& TcpStoreServer::address() const noexcept { return impl_->address; }
const std::string& TcpStoreServer::token() const noexcept { return impl_->token; }

}  // namespace unisono
