#include <mutex>
#include <vector>

#include <fmt/format.h>

#include <unisono/error.hpp>
#include <unisono/store.hpp>

#include "base/backoff.hpp"
#include "base/process.hpp"
#include "base/socket.hpp"
#include "store/address.hpp"
#include "store/entry.hpp"
#include "store/frame.hpp"

namespace unisono {
namespace internal {
namespace {

// A live server may take this long over each step, even if the caller's time is up.
constexpr Millis kGrace{1000};
constexpr Millis kLongestWait = std::chrono::hours(1);

// Both requests can be repeated safely, so a lost connection is simply made again.
class TcpStore final : public Store, public Addressed {
 public:
  TcpStore(Address address, std::string token)
      : address_(std::move(address)), token_(std::move(token)) {}

  std::optional<Address> address() const override { return address_; }

  void set(std::string_view key, std::string_view value, Millis timeout) override {
    check_entry(key, value);
    request({Frame::Kind::set, std::string(key), std::string(value)}, Deadline(timeout));
  }

  std::optional<std::string> get(std::string_view key, Millis timeout) override {
    check_entry(key);
    const Deadline deadline(timeout);
    while (true) {
      Frame reply = request({Frame::Kind::get, std::string(key)}, deadline);
      if (reply.kind == Frame::Kind::done) return std::move(reply.value);
      if (deadline.expired()) return std::nullopt;
    }
  }

 private:
  Frame request(Frame frame, const Deadline& deadline) {
    std::string why;
    for (Backoff backoff;; backoff.pause()) {
      std::optional<FrameStream> stream = take_idle();
      const bool fresh = !stream;
      if (fresh) stream = open(deadline, why);
      if (stream) {
        frame.wait_millis = static_cast<uint32_t>(deadline.left(kLongestWait).count());
        if (auto reply = exchange(*stream, frame, deadline, why)) {
          keep_idle(std::move(*stream));
          return std::move(*reply);
        }
      }
      if (deadline.expired() && (fresh || !stream->broken())) {
        throw Error(Code::timeout,
                    fmt::format("cannot reach the store at {}: {}", address_.to_string(), why));
      }
    }
  }

  std::optional<FrameStream> open(const Deadline& deadline, std::string& why) const {
    Fd socket = connect_to(address_, Deadline(std::max(deadline.left(kLongestWait), kGrace)), why);
    if (!socket) return std::nullopt;
    FrameStream stream(std::move(socket));
    const auto reply = exchange(stream, {Frame::Kind::hello, token_}, deadline, why);
    if (!reply) return std::nullopt;
    if (reply->kind != Frame::Kind::done) {
      throw Error(Code::invalid_argument,
                  fmt::format("the store at {} refused our token", address_.to_string()));
    }
    return stream;
  }

  static std::optional<Frame> exchange(FrameStream& stream, const Frame& frame,
                                       const Deadline& deadline, std::string& why) {
    stream.queue(frame);
    while (true) {
      stream.flush();
      if (auto reply = stream.receive(max_value_bytes)) return reply;
      if (stream.broken()) {
        why = "it closed the connection, or is no Unisono store";
        return std::nullopt;
      }
      const short events = stream.has_queued() ? POLLOUT : POLLIN;
      if (!await_socket(stream.socket(), events, Deadline(deadline.left(kLongestWait) + kGrace))) {
        why = "it does not answer";
        return std::nullopt;
      }
    }
  }

  // Each request has a connection to itself, so that one thread's `get` holds up no other's `set`.
  // A forked child leaves its parent's alone.
  std::optional<FrameStream> take_idle() {
    if (guard_.inherited()) return std::nullopt;
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return std::nullopt;
    FrameStream stream = std::move(idle_.back());
    idle_.pop_back();
    return stream;
  }

  void keep_idle(FrameStream stream) {
    if (guard_.inherited()) return;
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(stream));
  }

  Address address_;
  std::string token_;
  ForkGuard guard_;
  std::mutex mutex_;
  std::vector<FrameStream> idle_;
};

}  // namespace
}  // namespace internal

std::shared_ptr<Store> tcp_store(std::string_view address, std::string token) {
  internal::check_token(token);
  internal::Address parsed = internal::Address::parse(address);
  if (parsed.port == 0) throw Error(Code::invalid_argument, "a store cannot be reached at port 0");
  return std::make_shared<internal::TcpStore>(std::move(parsed), std::move(token));
}

}  // namespace unisono
