// The client of the TCP store, which tcp_store() returns.
#include <atomic>
#include <mutex>
#include <vector>

#include <fmt/format.h>

#include <unisono/error.hpp>
#include <unisono/store.hpp>

#include "core/backoff.hpp"
#include "core/errors.hpp"
#include "net/address.hpp"
#include "net/client.hpp"
#include "os/process.hpp"
#include "store/common.hpp"

namespace unisono {
namespace internal {
namespace {

// The time that the server is allowed for a connect or a reply, even after the caller's deadline.
constexpr Millis kGrace{1000};
constexpr Millis kLongestWait = std::chrono::hours(1);

// `set` and `get` are both idempotent, so after a lost connection the client reconnects and repeats
// the request.
class TcpStore final : public Store, public Addressed {
 public:
  TcpStore(Address address, std::string token)
      : address_(std::move(address)), token_(std::move(token)) {}

  std::optional<Address> address() const override { return address_; }
  bool is_absent() const override { return is_absent_; }

  void set(std::string_view key, std::string_view value, Millis timeout) override {
    check_entry(key, value);
    request({Frame::Kind::set, std::string(key), std::string(value)}, Deadline(timeout));
  }

  std::optional<std::string> get(std::string_view key, Millis timeout) override {
    check_entry(key);
    const Deadline deadline(timeout);
    // A crowded server says that the key is missing before the time is up.
    for (Backoff backoff;; backoff.pause()) {
      Frame reply = request({Frame::Kind::get, std::string(key)}, deadline);
      if (reply.kind == Frame::Kind::reply) return std::move(reply.value);
      if (deadline.expired()) return std::nullopt;
    }
  }

 private:
  Frame request(Frame frame, const Deadline& deadline) {
    for (Backoff backoff;; backoff.pause()) {
      std::string why;
      std::optional<Client> client = take_idle();
      const bool is_reused = client.has_value();
      if (!is_reused) {
        Connection fresh =
            connect_to(address_, Deadline(std::max(deadline.left(kLongestWait), kGrace)));
        why = fresh.why;
        is_absent_ = !fresh.socket;
        if (fresh.socket) client.emplace(std::move(fresh.socket), token_, max_value_bytes);
      }
      if (client) {
        frame.argument = static_cast<uint32_t>(deadline.left(kLongestWait).count());
        client->send(frame);
        if (std::optional<Frame> reply = client->receive(Millis(frame.argument) + kGrace)) {
          keep_idle(std::move(*client));
          return std::move(*reply);
        }
        if (client->state() == Client::State::denied)
          reject("the store at {} refused our token", address_.to_string());
        // The server may close an idle connection, so losing one does not mean that it is down.
        if (is_reused && client->has_ended()) continue;
        why = client->has_ended() ? "it closed the connection, or is no Unisono store"
                                  : "it does not answer";
      }
      if (deadline.expired()) {
        throw Error(Code::timeout,
                    fmt::format("cannot reach the store at {}: {}", address_.to_string(), why));
      }
    }
  }

  // Each request has a connection to itself, so that one thread's blocking `get` does not hold up
  // another's `set`. A forked child does not use the connections of its parent.
  std::optional<Client> take_idle() {
    if (guard_.inherited()) return std::nullopt;
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return std::nullopt;
    Client client = std::move(idle_.back());
    idle_.pop_back();
    return client;
  }

  void keep_idle(Client client) {
    if (guard_.inherited()) return;
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(client));
  }

  Address address_;
  std::string token_;
  std::atomic<bool> is_absent_{false};
  ForkGuard guard_;
  std::mutex mutex_;
  std::vector<Client> idle_;
};

}  // namespace
}  // namespace internal

std::shared_ptr<Store> abi2::tcp_store(std::string_view address, std::string token) {
  internal::check_token(token);
  internal::Address parsed = internal::Address::parse(address);
  if (parsed.port == 0) throw Error(Code::invalid_argument, "a store cannot be reached at port 0");
  return std::make_shared<internal::TcpStore>(std::move(parsed), std::move(token));
}

}  // namespace unisono
