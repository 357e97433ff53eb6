// The Transport over TCP sockets: one connection for each route, opened by whoever sends first.
//
// Data counts as delivered once the kernel has it, so no call waits for an acknowledgement. The
// kernel goes on sending after the process has ended, unless the peer writes to the connection:
// that resets it, and discards what has not arrived. Hence a connection for each kind of traffic:
//
// - On that for collectives, the peer writes only what this rank reads before its call ends, and
//   the next call's data. By then the peer has all of this call's.
// - On that for transfers, the peer writes only for a transfer that this rank has a part in,
//   unless it sends what nobody receives. A rank that leaves in order outwaits that risk.
// - Whatever may come at any time, such as a status request, is control traffic.
#include <linux/sockios.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <map>
#include <set>

#include "core/token.hpp"
#include "multihost/transport/spares.hpp"
#include "multihost/transport/tcp_stream.hpp"
#include "net/wire.hpp"

namespace unisono::internal {
namespace {

// A connection opens with a Greeting, which the listener answers with one byte.
struct Greeting {
  Token secret;  // the listener's
  int32_t rank;
  uint32_t traffic;
};

enum class GreetingReply : uint8_t {
  accepted,
  crossed,  // both ranks have dialled, and the listener's connection counts
  wrong_secret,
};

class TcpTransport final : public Transport {
 public:
  TcpTransport(const Interface& interface, int rank)
      : rank_(rank), address_{interface.ip, 0}, listener_(listen_on(address_)) {
    events_ = Fd(epoll_create1(EPOLL_CLOEXEC));
    if (!events_) throw shortage_error();
    watch(listener_, nullptr);
  }

  std::string address() const override { return encode(secret_) + address_.to_string(); }
  void set_rank(int rank) override { rank_ = rank; }

  void add_peer(int rank, std::string address) override {
    addresses_.resize(std::max<size_t>(addresses_.size(), rank + 1));
    addresses_[rank] = std::move(address);
  }

  Mark send_message(Route to, ConstBytes head, ConstBytes body) override {
    return stream_to(to).send_message(head, body);
  }
  Mark send(Route to, ConstBytes data) override { return stream_to(to).send(data); }
  Mark receive(Route from, Bytes data) override {
    return activate(link_of(from)).stream.receive(data);
  }

  void withdraw(Traffic traffic) override {
    for (auto& [route, link] : links_) {
      if (route.traffic == traffic) link.stream.withdraw();
    }
  }

  RouteProgress progress_on(Route route) override { return link_of(route).stream.progress(); }

  void expect_message(Route from) override {
    if (const auto found = links_.find(from); found != links_.end())
      activate(found->second).expects_message = true;
  }

  bool may_yet_receive(Route from) override {
    const auto found = links_.find(from);
    return found != links_.end() && found->second.stream.is_reading();
  }

  bool has_sent_all(Traffic traffic) override {
    return std::ranges::none_of(active_, [&](const Link* link) {
      return link->route.traffic == traffic && link->stream.has_sends() &&
             !lost_.contains(link->route.peer);
    });
  }

  bool has_all_arrived(Traffic traffic) override {
    return std::ranges::all_of(links_, [&](const auto& entry) {
      const TcpStream& stream = entry.second.stream;
      int unacknowledged = 0;
      return entry.first.traffic != traffic || !stream.is_open() ||
             ioctl(stream.socket().get(), SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0;
    });
  }

  std::vector<int> known_peers() const override {
    std::set<int> ranks;
    for (const auto& [route, link] : links_) {
      if ((link.dials != 0 || link.stream.socket()) && !lost_.contains(route.peer) &&
          std::cmp_less(route.peer, addresses_.size()))
        ranks.insert(route.peer);
    }
    return {ranks.begin(), ranks.end()};
  }

  std::optional<int> unreported_lost_peer() const override {
    return unreported_.empty() ? std::nullopt : std::optional(unreported_[0]);
  }

  bool progress(Listener* listener) override {
    // While few routes are in use, trying each saves a system call between an arrival and its read.
    constexpr size_t kMostTriedDirectly = 4;
    constexpr unsigned kPassesPerEpoll = 32;
    const bool tries_directly = !active_.empty() && active_.size() <= kMostTriedDirectly;
    bool moved = (!tries_directly || passes_++ % kPassesPerEpoll == 0) && take_events();

    for (; listener != nullptr && !kept_.empty(); kept_.pop_front())
      listener->on_message(kept_.front().first, kept_.front().second);
    // By index, since a listener that sends a message may extend the list.
    for (size_t index = 0; index < active_.size(); ++index)  // NOLINT(modernize-loop-convert)
      moved |= advance(*active_[index], tries_directly, listener);
    std::erase_if(active_, [&](Link* link) { return !(link->is_active = is_in_use(*link)); });

    if (shortage_ != 0 && !std::exchange(has_reported_shortage_, true))
      throw shortage_error(shortage_);
    if (listener == nullptr || unreported_.empty()) return moved;
    for (const int rank : std::exchange(unreported_, {})) listener->on_peer_lost(rank);
    return true;
  }

  int arm() override {
    passes_ = 0;
    const auto has_work = [](const Link* link) { return link->stream.can_advance(); };
    return std::ranges::any_of(active_, has_work) || !unreported_.empty() ? -1 : events_.get();
  }

 private:
  struct Link {
    Route route;
    TcpStream stream = {};
    bool is_active = false;  // listed in `active_`
    bool expects_message = false;
    Fd dialled = {};  // this rank's own connection, until the peer has answered
    bool has_greeted = false;
    int dials = 0;
  };

  // An accepted connection whose Greeting is incomplete.
  struct Stranger {
    Fd socket;
    std::string greeting = {};
  };

  Link& link_of(Route route) {
    const auto found = links_.find(route);
    if (found != links_.end()) return found->second;
    constexpr size_t kFewLinks = 128;
    if (links_.size() >= kFewLinks) allow_descriptors(2 * links_.size());
    return links_.emplace(route, Link{route}).first->second;
  }

  Link& activate(Link& link) {
    if (!link.is_active) active_.push_back(&link);
    link.is_active = true;
    return link;
  }

  static bool is_in_use(const Link& link) {
    return link.stream.can_advance() || link.stream.has_sends() || link.stream.has_receives();
  }

  TcpStream& stream_to(Route route) {
    Link& link = activate(link_of(route));
    if (!link.stream.socket() && link.dials == 0) dial(link);
    return link.stream;
  }

  bool advance(Link& link, bool tries_directly, Listener* listener) {
    const bool awaits_data =
        std::exchange(link.expects_message, false) || link.stream.has_receives();
    if (tries_directly && awaits_data) link.stream.assume_readable();
    if (tries_directly) link.stream.assume_writable();
    return link.stream.advance([&](ConstBytes message) {
      if (listener != nullptr) return listener->on_message(link.route, message);
      kept_.emplace_back(link.route, std::vector(message.begin(), message.end()));
    });
  }

  // Once this process has run short, a broken connection proves nothing about the peer.
  void mark_lost(int rank) {
    if (lost_.insert(rank).second && shortage_ == 0) unreported_.push_back(rank);
  }

  // ---- Events. A socket that belongs to no link yet has a null `link`.

  void watch(const Fd& socket, Link* link, int change = EPOLL_CTL_ADD) {
    epoll_event event{EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {link}};
    if (epoll_ctl(events_.get(), change, socket.get(), &event) != 0)
      throw os_error("cannot watch a socket");
  }

  bool take_events() {
    std::array<epoll_event, 64> events;
    const int count = epoll_wait(events_.get(), events.data(), events.size(), 0);
    bool has_strangers = false;
    for (const epoll_event event : std::span(events).first(std::max(count, 0))) {
      auto* link = static_cast<Link*>(event.data.ptr);
      has_strangers |= link == nullptr;
      if (link == nullptr) continue;
      if (link->dialled) go_on_dialling(*link);
      if (!link->stream.socket()) continue;
      activate(*link).stream.assume_readable();
      link->stream.assume_writable();
      if ((event.events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0) mark_lost(link->route.peer);
    }
    // Last, because this may close a socket that has an event above.
    if (has_strangers) accept_strangers();
    return count > 0;
  }

  // ---- Opening connections.

  // Calls `open`. If no descriptor is free, records that, and draws on all spares but `keep`.
  Fd open_with_spares(size_t keep, FunctionRef<Fd(int& error)> open) {
    while (true) {
      int error = 0;
      Fd socket = open(error);
      if (!is_shortage(error)) return error == 0 ? std::move(socket) : Fd();
      if (shortage_ == 0) shortage_ = error;
      if (!spares_->release(keep)) return {};
    }
  }

  void dial(Link& link) {
    // A listener drops a connection whose Greeting is late, as it is if this process was stopped.
    constexpr int kMostDials = 8;
    const Address address = Address::parse(addresses_.at(link.route.peer).substr(sizeof(Token)));
    link.has_greeted = false;
    link.dialled = {};
    if (++link.dials <= kMostDials && !lost_.contains(link.route.peer))
      link.dialled =
          open_with_spares(0, [&](int& error) { return start_connecting(address, error); });
    link.dialled ? watch(link.dialled, &link) : mark_lost(link.route.peer);
  }

  void go_on_dialling(Link& link) {
    const int socket = link.dialled.get();
    if (!link.has_greeted) {
      const Greeting greeting{decode<Token>(addresses_[link.route.peer]), rank_,
                              static_cast<uint32_t>(link.route.traffic)};
      link.has_greeted = ::send(socket, &greeting, sizeof(greeting), MSG_NOSIGNAL) > 0;
      if (link.has_greeted || errno == EAGAIN) return;
      if (errno == EPIPE || errno == ECONNRESET) return dial(link);
      link.dialled = {};
      return mark_lost(link.route.peer);
    }
    GreetingReply reply{};
    const ssize_t length = recv(socket, &reply, sizeof(reply), 0);
    if (length < 0 && errno == EAGAIN) return;
    if (length <= 0) return dial(link);
    Fd answered = std::move(link.dialled);
    if (reply == GreetingReply::accepted) link.stream.attach(std::move(answered));
    if (reply > GreetingReply::crossed) mark_lost(link.route.peer);
  }

  void accept_strangers() {
    // Clients must not take the spares with which this rank will report a shortage.
    constexpr size_t kKeptSpares = 6;
    constexpr size_t kMostStrangers = 256;
    const auto accept = [&](int& error) {
      Fd client = Fd::close_on_fork(
          [&] { return accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); });
      error = client ? 0 : errno;
      return client;
    };
    std::erase_if(strangers_, [&](Stranger& stranger) { return hear_out(stranger); });
    // accept() reports a shortage even if no client is waiting, so look first.
    pollfd waiting{.fd = listener_.get(), .events = POLLIN, .revents = 0};
    while (poll(&waiting, 1, 0) > 0) {
      Stranger stranger{open_with_spares(kKeptSpares, accept)};
      if (!stranger.socket) return;
      watch(stranger.socket, nullptr);
      if (hear_out(stranger)) continue;
      if (strangers_.size() == kMostStrangers) strangers_.pop_front();
      strangers_.push_back(std::move(stranger));
    }
  }

  // Returns whether the stranger has been dealt with.
  bool hear_out(Stranger& stranger) {
    std::array<char, sizeof(Greeting)> bytes{};
    const ssize_t length =
        recv(stranger.socket.get(), bytes.data(), bytes.size() - stranger.greeting.size(), 0);
    if (length <= 0) return length == 0 || errno != EAGAIN;
    if (stranger.greeting.append(bytes.data(), length).size() < sizeof(Greeting)) return false;

    const auto reply = [&](GreetingReply answer) {
      return ::send(stranger.socket.get(), &answer, sizeof(answer), MSG_NOSIGNAL), true;
    };
    const auto greeting = decode<Greeting>(stranger.greeting);
    if (greeting.secret != secret_ || greeting.rank < 0 ||
        greeting.traffic > static_cast<uint32_t>(Traffic::collectives))
      return reply(GreetingReply::wrong_secret);
    Link& link = link_of({greeting.rank, static_cast<Traffic>(greeting.traffic)});
    // If both ranks have dialled, the lower one's connection counts.
    if (link.stream.socket() || (link.dialled && rank_ < greeting.rank))
      return reply(GreetingReply::crossed);
    reply(GreetingReply::accepted);
    link.dialled = {};
    watch(stranger.socket, &link, EPOLL_CTL_MOD);
    activate(link).stream.attach(std::move(stranger.socket));
    return true;
  }

  int rank_;
  Token secret_ = random_token();
  std::shared_ptr<Spares> spares_ = Spares::refilled();
  Address address_;
  Fd listener_;
  Fd events_;
  std::vector<std::string> addresses_;
  std::map<Route, Link> links_;
  std::vector<Link*> active_;
  std::deque<Stranger> strangers_;
  std::deque<std::pair<Route, std::vector<std::byte>>> kept_;
  std::set<int> lost_;
  std::vector<int> unreported_;
  unsigned passes_ = 0;
  int shortage_ = 0;  // an errno value
  bool has_reported_shortage_ = false;
};

}  // namespace

std::unique_ptr<Transport> open_tcp_transport(const Interface& interface, int rank) {
  return std::make_unique<TcpTransport>(interface, rank);
}

}  // namespace unisono::internal
