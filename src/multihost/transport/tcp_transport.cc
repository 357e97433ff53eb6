// The Transport over TCP: one Connection for each route, opened at first use, and more if its
// Lanes want them.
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
#include <sys/epoll.h>

#include <map>
#include <ranges>

#include "multihost/transport/lanes.hpp"
#include "multihost/transport/switchboard.hpp"

namespace unisono::internal {
namespace {

class TcpTransport final : public Transport {
 public:
  TcpTransport(std::vector<Fd> sockets, const Contact& own, const Token& key, int rank)
      : switchboard_(watched(std::move(sockets)), own, key, rank) {}

  std::string describe() const override {
    const auto open = std::ranges::find_if(
        links_, [](const auto& entry) { return entry.second.stream.connection().has_value(); });
    if (open == links_.end()) return "TCP";
    const Connection& connection = *open->second.stream.connection();
    const Address own = Address::local_end(connection.socket()).value_or(Address());
    return fmt::format("{} on {}", connection.is_encrypted() ? "TLS" : "TCP",
                       Interface::with_address(own.host).value_or(Interface{own.host, ""}).name);
  }

  void set_rank(int rank) override { switchboard_.set_rank(rank); }
  void add_peer(int rank, const std::string& contact) override {
    switchboard_.add_peer(rank, contact);
  }

  Mark send_message(Route to, ConstBytes head, ConstBytes body) override {
    return open(to, Want::now).lanes.send_message(head, body);
  }
  Mark send(Route to, ConstBytes data) override {
    Link& link = open(to, Want::now);
    const Mark mark = link.lanes.send(data);
    feed(link);
    return mark;
  }
  Mark receive(Route from, Bytes data) override {
    Link& link = open(from, Want::later);
    const Mark mark = link.receives.post(data);
    for (auto& [route, lane] : range_of(from)) activate(lane).stream.look_again();
    return mark;
  }

  void withdraw(Traffic traffic) override {
    for (auto& [route, link] : links_) {
      if (route.traffic != traffic) continue;
      link.stream.withdraw();
      link.lanes.withdraw();
      link.receives.withdraw();
    }
  }

  RouteProgress progress_on(Route route) override {
    Link& link = link_of(route);
    const Mark sent = link.lanes.sent();
    return {sent, sent, link.receives.received()};
  }

  void expect_message(Route from) override {
    if (const auto found = links_.find(from); found != links_.end())
      activate(found->second).expects_message = true;
  }

  void expect_route(Route route) override { open(route, Want::later); }

  void let_peer_dial(Route route) override {
    expect_route(route);
    link_of(route).want = Want::now;
  }

  bool may_yet_receive(Route from) override {
    return std::ranges::any_of(range_of(from), [&](const auto& lane) {
      return lane.second.stream.is_reading() || switchboard_.has_claimed(lane.first);
    });
  }

  Backlog backlog(std::optional<Route> only) override {
    Backlog total;
    for (const auto& [route, link] : only ? range_of(*only) : Range(links_)) {
      const Backlog own = link.stream.backlog();
      (route.traffic >= Traffic::transfers ? total.data : total.notices) += own.data;
      total.notices += own.notices;
    }
    return total;
  }

  // After an outage, the kernel may pause for as long again before it resends. Only a fresh
  // connection can show that the link is back, and that waiting for the kernel is worth while.
  Motion motion() override {
    constexpr int kRetriesOfAnOutage = 2;
    Motion total{0, switchboard_.outages_ended()};
    for (auto& [route, link] : links_) {
      if (!link.stream.is_open()) continue;
      const Connection::Flow flow = link.stream.connection()->flow();
      if (route.traffic == Traffic::collectives) total.of_collectives += flow.bytes_moved;
      const bool is_out = flow.failed_retries >= kRetriesOfAnOutage;
      if (!std::exchange(link.is_out, is_out) && is_out) switchboard_.probe(route.peer);
    }
    return total;
  }

  void say_goodbye() override {
    is_leaving_ = true;
    switchboard_.close();
    for (auto& [route, link] : links_) link.lanes.feed(/*all=*/true);
    for (auto& [route, link] : links_) activate(link).stream.say_goodbye();
  }

  std::optional<int> unreported_lost_peer() const override {
    return unreported_.empty() ? std::nullopt : std::optional(unreported_[0].first.peer);
  }

  bool progress(Observer* observer) override {
    // While few routes are in use, trying each saves a system call between an arrival and its read.
    constexpr size_t kMostTriedDirectly = 4;
    constexpr unsigned kPassesPerEpoll = 32;
    const bool tries_directly = !active_.empty() && active_.size() <= kMostTriedDirectly;
    const bool takes_events = !tries_directly || unopened_ != 0 || passes_++ % kPassesPerEpoll == 0;
    bool moved = takes_events && take_events(observer);

    for (; observer != nullptr && !kept_.empty(); kept_.pop_front())
      observer->on_message(kept_.front().first, kept_.front().second);
    // By index, since an observer that sends a message may extend the list.
    for (size_t index = 0; index < active_.size(); ++index)  // NOLINT(modernize-loop-convert)
      moved |= advance(*active_[index], tries_directly, observer);
    unopened_ = 0;
    std::erase_if(active_, [&](Link* link) {
      unopened_ += link->stream.connection() ? 0 : 1;
      return !(link->is_active = is_in_use(*link));
    });

    if (switchboard_.shortage() && !std::exchange(has_reported_shortage_, true))
      throw Error(*switchboard_.shortage());
    if (observer == nullptr || unreported_.empty()) return moved;
    for (const auto& [route, ending] : std::exchange(unreported_, {}))
      observer->on_end(route, ending);
    return true;
  }

  int arm() override {
    passes_ = 0;
    const auto has_work = [](const Link* link) { return link->stream.can_advance(); };
    return std::ranges::any_of(active_, has_work) || !unreported_.empty() ? -1 : events_.get();
  }

 private:
  // The sender dials. The other end does so later, in case only it can, as from behind NAT.
  enum class Want : uint8_t { never, later, now };

  struct Link {
    // The first lane's link also holds what all lanes of its route share.
    Link(Route own, Link* first_lane)
        : route(own), first(first_lane != nullptr ? *first_lane : *this), stream(first.receives) {
      if (first_lane == nullptr) lanes.add(stream);
    }

    Route route;
    Link& first;
    Receives receives;
    Lanes lanes;
    TcpStream stream;
    Want want = Want::never;
    bool is_active = false;  // listed in `active_`
    bool expects_message = false;
    bool is_out = false;
    bool has_widened = false;
    bool has_ended = false;
  };

  Link& link_of(Route route) {
    const auto found = links_.find(route);
    if (found != links_.end()) return found->second;
    constexpr size_t kFewLinks = 128;
    if (links_.size() >= kFewLinks) allow_descriptors(2 * links_.size());
    Link* first = route.lane != 0 ? &link_of({route.peer, route.traffic}) : nullptr;
    return links_.try_emplace(route, route, first).first->second;
  }

  using Range = std::ranges::subrange<std::map<Route, Link>::iterator>;
  Range range_of(Route route) {
    return {links_.lower_bound(route), links_.upper_bound({route.peer, route.traffic, UINT8_MAX})};
  }

  Link& activate(Link& link) {
    if (!link.is_active) active_.push_back(&link);
    link.is_active = true;
    return link;
  }

  static bool is_in_use(const Link& link) {
    return link.stream.can_advance() || link.stream.has_sends() || has_receives(link);
  }

  // Other lanes than the first are mostly idle, and wait for an event.
  static bool has_receives(const Link& link) {
    return !link.receives.empty() && link.stream.is_open();
  }

  Link& open(Route route, Want want) {
    constexpr Millis kLater{250};
    Link& link = activate(link_of(route));
    if (link.want >= want) return link;
    link.want = want;
    switchboard_.open(route, want == Want::now ? Millis(0) : kLater);
    if (want == Want::now && !link.stream.connection()) advance_switchboard();
    return link;
  }

  // Only open lanes are used, since this rank may be unable to dial, as towards NAT.
  void feed(Link& link) {
    link.lanes.feed();
    if (link.lanes.all().size() > 1) {
      for (auto& [route, lane] : range_of(link.route)) {
        if (lane.stream.has_sends()) activate(lane);
      }
    }
    if (!link.lanes.wants_more() || std::exchange(link.has_widened, true)) return;
    for (Route route = link.route; ++route.lane < Lanes::kMost;) {
      link_of(route);
      switchboard_.open(route, Millis(0));
    }
    advance_switchboard();
  }

  bool advance(Link& link, bool tries_directly, Observer* observer) {
    const bool awaits_data = std::exchange(link.expects_message, false) || has_receives(link);
    if (tries_directly && awaits_data) link.stream.assume_readable();
    if (tries_directly) link.stream.assume_writable();
    const bool moved = link.stream.advance([&](ConstBytes message) {
      if (observer != nullptr) return observer->on_message(link.route, message);
      kept_.emplace_back(link.route, std::vector(message.begin(), message.end()));
    });
    if (link.first.lanes.has_waiting()) feed(link.first);
    if (const std::optional<Ending> ending = link.stream.ending();
        ending && !std::exchange(link.has_ended, true))
      unreported_.emplace_back(link.route, *ending);
    return moved;
  }

  // ---- Events. A socket that is the Switchboard's has a null `link`.

  void watch(const Fd& socket, Link* link, int change = EPOLL_CTL_ADD) const {
    epoll_event event{EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {link}};
    if (epoll_ctl(events_.get(), change, socket.get(), &event) != 0)
      throw os_error("cannot watch a socket");
  }

  std::vector<Fd> watched(std::vector<Fd> sockets) const {
    if (!events_) throw shortage_error();
    for (const Fd& socket : sockets) watch(socket, nullptr);
    return sockets;
  }

  bool take_events(const Observer* observer) {
    std::array<epoll_event, 64> events;
    const int count = epoll_wait(events_.get(), events.data(), events.size(), 0);
    bool is_for_switchboard = switchboard_.is_due();
    for (const epoll_event event : std::span(events).first(std::max(count, 0))) {
      auto* link = static_cast<Link*>(event.data.ptr);
      is_for_switchboard |= link == nullptr;
      if (link == nullptr) continue;
      activate(*link).stream.assume_readable();
      link->stream.assume_writable();
    }
    if (!is_for_switchboard) return count > 0;
    if (observer != nullptr)
      switchboard_.stop_dialling([&](int peer) { return observer->is_gone(peer); });
    advance_switchboard();
    return count > 0;
  }

  void advance_switchboard() {
    const auto on_open = [&](Route route, Connection connection) {
      Link& link = activate(link_of(route));
      watch(connection.socket(), &link, EPOLL_CTL_MOD);
      link.want = Want::now;
      link.stream.attach(std::move(connection));
      if (route.lane != 0) link.first.lanes.add(link.stream);
      if (is_leaving_) link.stream.say_goodbye();
    };
    switchboard_.advance(on_open, [&](const Fd& socket) { watch(socket, nullptr); });
  }

  Fd events_{epoll_create1(EPOLL_CLOEXEC)};
  Switchboard switchboard_;
  std::map<Route, Link> links_;
  std::vector<Link*> active_;
  size_t unopened_ = 0;  // of those
  std::deque<std::pair<Route, std::vector<std::byte>>> kept_;
  std::vector<std::pair<Route, Ending>> unreported_;
  unsigned passes_ = 0;
  bool is_leaving_ = false;
  bool has_reported_shortage_ = false;
};

}  // namespace

std::unique_ptr<Transport> open_tcp_transport(std::vector<Fd> sockets, const Contact& own,
                                              const Token& key, int rank) {
  return std::make_unique<TcpTransport>(std::move(sockets), own, key, rank);
}

}  // namespace unisono::internal
