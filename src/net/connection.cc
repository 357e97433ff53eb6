// The handshake of a Connection, and its settings in the kernel.
#include "net/connection.hpp"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>

#include <climits>

#include "core/text.hpp"
#include "net/wire.hpp"

namespace unisono::internal {
namespace {

constexpr std::array<char, 6> kGreetingMagic{'U', 'n', 'i', 's', 'o', 2};

// Keep-alives stop a firewall from forgetting an idle connection. They are not there to find a dead
// peer: the user's time-out alone says how long a silence may last, so the kernel must not give up.
void keep_open(const Fd& socket) {
  constexpr int kSecondsBetweenKeepAlives = 30;
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, kSecondsBetweenKeepAlives);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, kSecondsBetweenKeepAlives);
  // This replaces the limits on both unanswered keep-alives and retransmissions, with 24 days.
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, INT_MAX);
}

}  // namespace

Encryption encryption_setting() {
  const std::string given = environment_variable("UNISONO_ENCRYPT").value_or("");
  if (given.empty() || lowercase(given) == "auto") return Encryption::if_exposed;
  if (const auto is_on = parse_switch(given)) return *is_on ? Encryption::on : Encryption::off;
  reject("UNISONO_ENCRYPT is {}, but must be on, off or auto", quote(given, 40));
}

std::string describe_denial(std::string_view one, std::string_view other) {
  return fmt::format(
      "{} and {} have different keys. Give all hosts of a job the same token, in UNISONO_TOKEN, or "
      "else the same ~/.config/unisono/key",
      one, other);
}

std::string name_this_host(const Fd& socket) {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  const std::optional<Address> own = Address::local_end(socket);
  return own ? fmt::format("{} ({})", name.data(), own->host) : name.data();
}

Connection::Connection(Fd socket, Side side, const Credentials& credentials)
    : stream_(std::move(socket)),
      side_(side),
      step_(is_dialer() ? Step::connecting : Step::greeting),
      credentials_(credentials) {
  set_option(stream_.socket(), IPPROTO_TCP, TCP_NODELAY, 1);
}

Connection::Proof Connection::prove() {
  while (step_ < Step::open) {
    const Step next = take_step();
    if (next == step_ && end() == ByteStream::End::none) return Proof::pending;
    step_ = next == step_ ? Step::failed : next;
    if (step_ == Step::open) keep_open(socket());
  }
  if (step_ == Step::open) return Proof::given;
  return step_ == Step::denied ? Proof::denied : Proof::failed;
}

std::string Connection::why_failed() const {
  return connect_error_ != 0 ? std::generic_category().message(connect_error_)
                             : "another program, job or release of Unisono answers there";
}

Connection::Step Connection::take_step() {
  if (step_ == Step::connecting) return finish_connecting();
  if (step_ == Step::greeting) return exchange_greetings();
  if (step_ == Step::proving) return exchange_proofs();
  return tls_->shake_hands(stream_) ? Step::open : step_;
}

Connection::Step Connection::finish_connecting() {
  pollfd writable = poll_request();
  if (!poll_for({&writable, 1}, Millis(0))) return step_;
  socklen_t length = sizeof(connect_error_);
  getsockopt(socket().get(), SOL_SOCKET, SO_ERROR, &connect_error_, &length);
  if (connect_error_ != 0) return Step::failed;
  greet();
  return Step::greeting;
}

void Connection::greet() {
  Greeting& own = greetings_.at(static_cast<size_t>(side_));
  own = {kGreetingMagic, side_, Encryption::off, credentials_.purpose, random_token(), {}};
  const std::optional<Address> here = Address::local_end(socket());
  if (const std::optional<Address> there = Address::remote_end(socket()); here && there) {
    const bool is_public =
        credentials_.encryption == Encryption::if_exposed && !is_private(there->host);
    own.encryption = is_public ? Encryption::on : credentials_.encryption;
    const auto text = [](const Address& end) { return pack_ip(end.host) + encode(end.port); };
    own.path =
        keyed_digest("", is_dialer() ? text(*here) + text(*there) : text(*there) + text(*here));
  }
  say(own);
}

Connection::Step Connection::exchange_greetings() {
  const std::optional<Greeting> theirs = hear<Greeting>();
  if (!theirs) return step_;
  // A socket that dials an unused port of its own host can connect to itself, and hear its own
  // side.
  const Side other = is_dialer() ? Side::listener : Side::dialer;
  if (theirs->magic != kGreetingMagic || theirs->side != other ||
      theirs->purpose != credentials_.purpose)
    return Step::failed;
  greetings_.at(static_cast<size_t>(other)) = *theirs;
  is_dialer() ? say(derive("dialer")) : greet();
  return Step::proving;
}

Connection::Step Connection::exchange_proofs() {
  const std::optional<Token> proof = hear<Token>();
  if (!proof) return step_;
  const bool is_right = same_secret(*proof, derive(is_dialer() ? "listener" : "dialer"));
  if (!is_dialer()) say(is_right ? derive("listener") : Token());
  if (!is_right) return Step::denied;

  // An indirect path may be public, or its relay a stranger who means to take over once the proofs
  // have passed.
  const Encryption wanted = std::max(greetings_[0].encryption, greetings_[1].encryption);
  if (wanted == Encryption::off || (wanted == Encryption::if_exposed && is_direct()))
    return Step::open;
  tls_ = std::make_unique<Tls>(derive("tls"), is_dialer());
  return Step::securing;
}

Token Connection::derive(std::string_view what) const {
  return keyed_digest(encode(credentials_.key), encode(greetings_).append(what));
}

// A new socket has room for the whole handshake.
template <class Message>
void Connection::say(Message message) {
  iovec whole{&message, sizeof(message)};
  if (stream_.write({&whole, 1}) != sizeof(message)) stream_.set_broken();
}

template <class Message>
std::optional<Message> Connection::hear() {
  std::array<char, sizeof(Message)> bytes;
  while (heard_.size() < sizeof(Message)) {
    iovec rest{bytes.data(), sizeof(Message) - heard_.size()};
    const size_t length = stream_.read({&rest, 1});
    if (length == 0) return std::nullopt;
    heard_.append(bytes.data(), length);
  }
  return decode<Message>(std::exchange(heard_, {}));
}

Connection::Flow Connection::flow() const {
  constexpr int kClosed = 7;  // TCP_CLOSE, whose header clashes with <linux/tcp.h>
  tcp_info info{};
  socklen_t length = sizeof(info);
  int queued = 0;
  if (getsockopt(socket().get(), IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
      info.tcpi_state != kClosed)
    ioctl(socket().get(), SIOCOUTQ, &queued);
  return {info.tcpi_bytes_acked + info.tcpi_bytes_received, static_cast<size_t>(queued),
          info.tcpi_backoff,
          info.tcpi_notsent_bytes != 0 &&
              info.tcpi_snd_wnd < queued - info.tcpi_notsent_bytes + (64 << 10)};
}

void Connection::acknowledge_now() const { set_option(socket(), IPPROTO_TCP, TCP_QUICKACK, 1); }

}  // namespace unisono::internal
