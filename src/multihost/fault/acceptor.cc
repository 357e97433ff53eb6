#include "multihost/fault/acceptor.hpp"

#include <algorithm>
#include <list>

#include "multihost/fault/message.hpp"
#include "net/socket.hpp"
#include "os/process.hpp"

namespace unisono::internal {
namespace {

// After this long without a motion, the proposer counts as lost.
constexpr Millis kLeadLasts{1000};
constexpr Millis kClerkNap{100};

struct Visitor {
  Fd socket;
  IncomingLetter motion;
  std::optional<OutgoingLetter> reply = {};
  Deadline stay{Millis(10'000)};
};

}  // namespace

Clerk::Clerk(std::unique_ptr<Tripwire> box, const Token& secret, int rank, std::string contact)
    : box_(std::move(box)),
      secret_(secret),
      rank_(rank),
      record_{.contact = std::move(contact)},
      thread_(start_thread("unisono-clerk", [this] {
        while (!closing_) {
          if (caught([&] { serve(); })) std::this_thread::sleep_for(kClerkNap);
        }
      })) {}

Clerk::~Clerk() {
  closing_ = true;
  thread_.join();
}

void Clerk::serve() {
  std::list<Visitor> visitors;
  const auto is_done_with = [&](Visitor& visitor) {
    if (visitor.stay.expired()) return true;
    if (!visitor.reply) {
      const Delivery state = visitor.motion.read_from(visitor.socket);
      if (state != Delivery::whole) return state == Delivery::broken;
      visitor.reply.emplace(secret_, answer(Motion::from_wire(visitor.motion.body())).to_wire());
    }
    return visitor.reply->write_to(visitor.socket) != Delivery::under_way;
  };
  const auto is_stranger = [](const Visitor& visitor) {
    return !visitor.motion.has_shown_secret();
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

Reply Clerk::answer(Motion motion) {
  if (motion.kind == Motion::Kind::decide) learn(motion.text);
  const std::scoped_lock lock(mutex_);
  Reply::State& state = record_.state;
  if (motion.from < rank_) led_.emplace(kLeadLasts);
  if (motion.kind == Motion::Kind::roll_call && motion.from < rank_) {
    missing_.clear();
    for (const std::string& rank : unbundle(motion.text)) missing_.push_back(decode<int>(rank));
  }
  if (state.decided == 0 && motion.ballot >= state.promised) {
    state.promised = motion.ballot;
    if (motion.kind == Motion::Kind::accept) {
      state.accepted = motion.ballot;
      record_.decree = std::move(motion.text);
    }
  }
  // A decree is long, so it goes only to those who lack it.
  const bool is_news = state.decided != 0 ? motion.kind != Motion::Kind::decide
                                          : motion.kind == Motion::Kind::prepare;
  return {state, record_.contact, is_news ? record_.decree : ""};
}

std::optional<std::string> Clerk::decree(Millis longest) {
  std::unique_lock lock(mutex_);
  if (!decided_.wait_for(lock, longest, [&] { return record_.state.decided != 0; }))
    return std::nullopt;
  return record_.decree;
}

void Clerk::learn(std::string decree) {
  const std::scoped_lock lock(mutex_);
  record_.decree = std::move(decree);
  record_.state.decided = 1;
  decided_.notify_all();
}

bool Clerk::is_led() {
  const std::scoped_lock lock(mutex_);
  return led_ && !led_->expired();
}

std::vector<int> Clerk::missing() {
  const std::scoped_lock lock(mutex_);
  return missing_;
}

void Clerk::set_overdue() {
  const std::scoped_lock lock(mutex_);
  record_.state.is_overdue = 1;
}

void Clerk::withdraw() {
  const std::scoped_lock lock(mutex_);
  record_.contact.clear();
}

}  // namespace unisono::internal
