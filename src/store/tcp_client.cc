// The client of the TCP store, which tcp_store() returns.
#include <atomic>
#include <mutex>
#include <vector>

#include <fmt/format.h>

#include <unisono/error.hpp>
#include <unisono/store.hpp>

#include "core/backoff.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "net/dialer.hpp"
#include "net/frame.hpp"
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
      : address_(std::move(address)),
        token_(std::move(token)),
        credentials_(store_credentials(token_)) {}

  std::optional<Address> address() const override { return address_; }
  bool is_absent() const override { return is_absent_; }
  std::string token() const override { return std::string(trim(token_)); }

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
      std::optional<FrameStream> client = take_idle();
      const bool is_reused = client.has_value();
      if (!is_reused) client = dial(deadline, why);
      if (client) {
        frame.argument = static_cast<uint32_t>(deadline.left(kLongestWait).count());
        client->send(frame);
        if (std::optional<Frame> reply = client->receive(Millis(frame.argument) + kGrace)) {
          keep_idle(std::move(*client));
          return std::move(*reply);
        }
        // The server may close an idle connection, so losing one does not mean that it is down.
        if (is_reused && client->has_ended()) continue;
        why = client->has_ended() ? "it closed the connection" : "it does not answer";
      }
      if (deadline.expired()) {
        throw Error(Code::timeout,
                    fmt::format("cannot reach the store at {}: {}", address_.to_string(), why));
      }
    }
  }

  std::optional<FrameStream> dial(const Deadline& deadline, std::string& why) try {
    Dialer dialer({address_}, credentials_);
    for (const Deadline grace(kGrace);;) {
      std::optional<Connection> connection = dialer.wait(Millis(10));
      is_absent_ = !connection && !dialer.has_reached_a_listener();
      if (connection) return FrameStream(std::move(*connection), max_value_bytes);
      why = dialer.why();
      if (deadline.expired() && (dialer.has_failed() || grace.expired())) return std::nullopt;
    }
  } catch (const Error& error) {
    throw Error(error.code(),
                fmt::format("the store at {}: {}", address_.to_string(), error.what()));
  }

  // Each request has a connection to itself, so that one thread's blocking `get` does not hold up
  // another's `set`. A forked child does not use the connections of its parent.
  std::optional<FrameStream> take_idle() {
    if (guard_.inherited()) return std::nullopt;
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return std::nullopt;
    FrameStream client = std::move(idle_.back());
    idle_.pop_back();
    return client;
  }

  void keep_idle(FrameStream client) {
    if (guard_.inherited()) return;
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(client));
  }

  Address address_;
  std::string token_;
  Credentials credentials_;
  std::atomic<bool> is_absent_{false};
  ForkGuard guard_;
  std::mutex mutex_;
  std::vector<FrameStream> idle_;
};

}  // namespace
}  // namespace internal

std::shared_ptr<Store> abi3::tcp_store(std::string_view address, std::string token) {
  internal::Address parsed = internal::Address::parse(address);
  if (parsed.port == 0) internal::reject("a store cannot be reached at port 0");
  return std::make_shared<internal::TcpStore>(std::move(parsed), std::move(token));
}

}  // namespace unisono
