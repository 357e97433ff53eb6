#include "multihost/fault/acceptor.hpp"

#include <algorithm>
#include <list>

#include "multihost/fault/message.hpp"
#include "net/socket.hpp"
#include "os/process.hpp"

namespace unisono::internal {
namespace {

// After this long without a request, the proposer counts as lost.
constexpr Millis kLeadLasts{1000};
constexpr Millis kClerkNap{100};

struct Visitor {
  Fd socket;
  IncomingLetter request;
  std::optional<OutgoingLetter> reply = {};
  Deadline stay{Millis(10'000)};
};

}  // namespace

Acceptor::Acceptor(std::unique_ptr<LivenessListener> box, const Token& secret, int rank,
                   std::string contact)
    : box_(std::move(box)),
      secret_(secret),
      rank_(rank),
      record_{.contact = std::move(contact)},
      thread_(start_thread("unisono-acceptor", [this] {
        while (!closing_) {
          if (caught([&] { serve(); })) std::this_thread::sleep_for(kClerkNap);
        }
      })) {}

Acceptor::~Acceptor() {
  closing_ = true;
  thread_.join();
}

void Acceptor::serve() {
  std::list<Visitor> visitors;
  const auto is_done_with = [&](Visitor& visitor) {
    if (visitor.stay.expired()) return true;
    if (!visitor.reply) {
      const Delivery state = visitor.request.read_from(visitor.socket);
      if (state != Delivery::whole) return state == Delivery::broken;
      visitor.reply.emplace(secret_,
                            answer(PaxosRequest::from_wire(visitor.request.body())).to_wire());
    }
    return visitor.reply->write_to(visitor.socket) != Delivery::under_way;
  };
  const auto is_stranger = [](const Visitor& visitor) {
    return !visitor.request.has_shown_secret();
  };

  while (!closing_) {
    std::vector<pollfd> watched{{box_->listener().get(), POLLIN, 0}};
    for (const Visitor& visitor : visitors)
      watched.push_back({visitor.socket.get(), visitor.reply ? short{POLLOUT} : short{POLLIN}, 0});
    poll_for(watched, kClerkNap);
    if (Fd socket = accept_client(box_->listener())) {
      if (std::cmp_greater_equal(std::ranges::count_if(visitors, is_stranger), kMostStrangers))
        visitors.erase(std::ranges::find_if(visitors, is_stranger));
      visitors.push_back({std::move(socket), IncomingLetter(secret_)});
    }
    visitors.remove_if(is_done_with);
  }
}

Reply Acceptor::answer(PaxosRequest request) {
  if (request.kind == PaxosRequest::Kind::decide) learn(request.text);
  const std::scoped_lock lock(mutex_);
  Reply::State& state = record_.state;
  if (request.from < rank_) led_.emplace(kLeadLasts);
  if (request.kind == PaxosRequest::Kind::roll_call && request.from < rank_) {
    missing_.clear();
    for (const std::string& rank : unbundle(request.text)) missing_.push_back(decode<int>(rank));
  }
  if (state.decided == 0 && request.ballot >= state.promised) {
    state.promised = request.ballot;
    if (request.kind == PaxosRequest::Kind::accept) {
      state.accepted = request.ballot;
      record_.value = std::move(request.text);
    }
  }
  // A value is long, so it goes only to those who lack it.
  const bool is_news = state.decided != 0 ? request.kind != PaxosRequest::Kind::decide
                                          : request.kind == PaxosRequest::Kind::prepare;
  return {state, record_.contact, is_news ? record_.value : ""};
}

std::optional<std::string> Acceptor::value(Millis longest) {
  std::unique_lock lock(mutex_);
  if (!decided_.wait_for(lock, longest, [&] { return record_.state.decided != 0; }))
    return std::nullopt;
  return record_.value;
}

void Acceptor::learn(std::string value) {
  const std::scoped_lock lock(mutex_);
  record_.value = std::move(value);
  record_.state.decided = 1;
  decided_.notify_all();
}

bool Acceptor::is_led() {
  const std::scoped_lock lock(mutex_);
  return led_ && !led_->expired();
}

std::vector<int> Acceptor::missing() {
  const std::scoped_lock lock(mutex_);
  return missing_;
}

void Acceptor::set_overdue() {
  const std::scoped_lock lock(mutex_);
  record_.state.is_overdue = 1;
}

void Acceptor::withdraw() {
  const std::scoped_lock lock(mutex_);
  record_.contact.clear();
}

}  // namespace unisono::internal
