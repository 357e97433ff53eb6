// When a Dialer tries which address.
#include "net/dialer.hpp"

#include <system_error>

namespace unisono::internal {
namespace {

// The head start of one address over the next. One whose listener has accepted is only busy, and
// should not lose to a slower network so soon.
constexpr Millis kHeadStart{100};
constexpr Millis kHeadStartIfAccepted{1000};
// The kernel doubles its pauses between retries, so it could miss the end of an outage by long.
constexpr Millis kTryAfreshAfter{500};
constexpr Millis kTimeAfterDenial{1000};

}  // namespace

std::optional<Connection> Dialer::advance(OnSocket on_socket) {
  for (auto one = tries_.begin(); one != tries_.end();) {
    const Connection::Proof proof = one->connection.prove();
    if (proof == Connection::Proof::given) return std::move(one->connection);
    if (proof == Connection::Proof::pending) {
      ++one;
      continue;
    }
    why_ = one->connection.why_failed();
    has_been_refused_ |= one->connection.was_refused();
    if (proof == Connection::Proof::denied) {
      why_ = describe_denial("this host, " + name_this_host(one->connection.socket()) + ",",
                             one->address.to_string());
      if (!denial_) denial_.emplace(why_, kTimeAfterDenial);
    }
    one = tries_.erase(one);
  }

  if (untried_.empty() && next_try_.expired()) start_round();
  const auto has_head_start = [](const Try& one) {
    return one.age.elapsed() < (one.connection.is_connecting() ? kHeadStart : kHeadStartIfAccepted);
  };
  while (!untried_.empty() && std::ranges::none_of(tries_, has_head_start)) start_try(on_socket);
  return std::nullopt;
}

void Dialer::start_round() {
  for (const Address& address : addresses_)
    std::ranges::copy(resolve(address, why_), std::back_inserter(untried_));
  constexpr int kMostDoublings = 8;
  next_try_ = Deadline(Millis(1 << std::min(++rounds_, kMostDoublings)));
}

// An address has at most two tries: its oldest, which a slow link may yet complete, and a fresh
// one.
void Dialer::start_try(OnSocket on_socket) {
  const Address address = untried_.front();
  auto newest = tries_.end();
  for (auto one = tries_.begin(); one != tries_.end(); ++one) {
    if (one->address == address) newest = one;
  }
  if (newest == tries_.end() || newest->age.elapsed() >= kTryAfreshAfter) {
    if (std::ranges::count(tries_, address, &Try::address) > 1) tries_.erase(newest);
    int error = 0;
    if (Fd socket = start_connecting(address, error)) {
      on_socket(socket);
      tries_.push_back({address, {std::move(socket), Connection::Side::dialer, credentials_}});
    } else if (is_shortage(error) && tries_.empty()) {
      throw shortage_error(error);
    } else {
      why_ = std::generic_category().message(error);
    }
  }
  untried_.pop_front();
}

void Dialer::add_poll_requests(std::vector<pollfd>& watched) const {
  for (const Try& one : tries_) watched.push_back(one.connection.poll_request());
}

std::optional<Connection> Dialer::wait(Millis longest) {
  std::vector<pollfd> watched;
  add_poll_requests(watched);
  if (rounds_ != 0) poll_for(watched, tries_.empty() ? next_try_.left(longest) : longest);
  std::optional<Connection> connection = advance();
  if (!connection && denial_ && (has_failed() || denial_->second.expired()))
    reject("{}", denial_->first);
  return connection;
}

bool Dialer::has_reached_a_listener() const {
  return std::ranges::any_of(tries_,
                             [](const Try& one) { return !one.connection.is_connecting(); });
}

}  // namespace unisono::internal
