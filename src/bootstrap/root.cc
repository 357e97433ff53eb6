// Admits ranks, collects their reports, and sends every rank the answers or the first failure.
#include "bootstrap/root.hpp"

#include <unistd.h>

#include <numeric>
#include <ranges>
#include <set>
#include <thread>

#include "bootstrap/placeholder.hpp"
#include "core/text.hpp"
#include "net/wire.hpp"

namespace unisono::internal {
namespace {

// The `mismatch` of a rank that cannot be part of this group.
std::optional<Error> check_request(const JoinRequest& request, int size, bool is_repeat) {
  const auto mismatch = [&](const std::string& text) {
    return Error(Code::mismatch, fmt::format("connect: rank {} {}", request.rank, text),
                 {request.rank});
  };
  if (request.version != kProtocolVersion) return mismatch("runs another version of Unisono");
  if (request.size != size || request.rank < 0 || request.rank >= size)
    return mismatch(fmt::format("passed size {}, rank 0 passed {}", request.size, size));
  if (is_repeat) return mismatch("connected twice. Each rank needs a number of its own");
  return std::nullopt;
}

// How long the root stays after a failure, to tell it to the ranks that have yet to join.
Millis time_to_stay(Code failure) {
  if (failure == Code::timeout || failure == Code::aborted) return Millis(0);
  // After these errors, the missing ranks may never connect.
  if (failure == Code::mismatch || failure == Code::peer_lost) return Millis(2000);
  return Millis::max();  // bounded by the attempt's deadline
}

}  // namespace

BootstrapRoot::BootstrapRoot(Attempt& attempt, const Credentials& credentials)
    : attempt_(attempt), listener_(*this, kMaxBootstrapBytes), has_joined_(attempt.size) {
  // At most one for each rank's connection, and three more if the rank is a thread of this process.
  allow_descriptors(size_t{4} * attempt.size);
  Fd socket = listen_at(credentials.purpose);
  if (!socket)
    throw Error(Code::invalid_argument, "another rank 0 is already setting up this group", {0});
  listener_.listen(std::move(socket), credentials);
  has_joined_[0] = true;

  std::vector<int> ranks(attempt.size);
  std::iota(ranks.begin(), ranks.end(), 0);
  placeholder_ = make_placeholder(attempt, ranks);
  show_as_joined(placeholder_, 0, ProcessId::own());
}

void BootstrapRoot::listen_on_tcp(std::vector<Fd> sockets, std::vector<Address> addresses,
                                  const Credentials& credentials) {
  for (Fd& socket : sockets) listener_.listen(std::move(socket), credentials);
  tcp_addresses_ = std::move(addresses);
}

// An answer that a lossy link has dropped would be lost for good if its rank then wrote to the
// closed connection.
void BootstrapRoot::finish() {
  is_finished_ = true;
  while (!listener_.has_delivered_all() && !attempt_.wait.deadline().has_expired() &&
         !is_interrupted(attempt_.options))
    listener_.poll(Millis(1));
}

std::string BootstrapRoot::exchange(std::string report, Answer answer, const std::string& hint) {
  reports_[0] = std::move(report);
  const auto describe = [&] {
    const bool is_out_of_reach = !have_all_joined() && !tcp_addresses_.empty();
    return Absence{"connect", missing(),
                   is_out_of_reach
                       ? "it has not started, or cannot reach " + tcp_addresses_[0].to_string()
                       : hint};
  };
  while (!failure_ && std::ssize(reports_) < attempt_.size) serve(describe);
  throw_if_failed();

  // Before any rank can finish, so that its next set-up with the same id cannot reach this root.
  listener_.stop_listening();

  Texts reports;
  for (auto& [rank, text] : std::exchange(reports_, {})) reports.push_back(std::move(text));
  const Texts answers = answer(reports);
  // By the end of the second exchange, the real segment exists or other hosts have been found.
  if (++exchanges_ == 2) placeholder_.reset();
  // Backwards, so that a relay gets its own answer after those that it passes on.
  for (const auto& [caller, rank] : std::views::reverse(rank_of_)) {
    send(caller, frame_of(BootstrapMessage::answer, answers[rank]));
    heard_at_[caller.client] = ticks();
  }
  return answers[0];
}

void BootstrapRoot::check(SupervisedWait::Describe describe) {
  listener_.poll(Millis(0));
  throw_if_failed();
  attempt_.wait.check(describe);
}

Error BootstrapRoot::give_up(const Error& cause) {
  fail(cause);
  const Deadline stay(time_to_stay(failure_.value().code()));
  caught([&] {
    while (!have_all_joined() && !stay.expired())
      serve([&] { return Absence{"connect", missing()}; });
  });
  return failure_.value();
}

void BootstrapRoot::serve(SupervisedWait::Describe describe) {
  if (const auto shortage = caught([&] { listener_.poll(kBootstrapNap); })) {
    if (!failure_) throw Error(*shortage);
    // Descriptors come free as the ranks that hold them hear of the failure.
    std::this_thread::sleep_for(Millis(1));
  }
  if (!next_check_.expired()) return;
  if (while_joining_ && !have_all_joined()) while_joining_();
  attempt_.wait.check(describe);
  next_check_.restart();
}

void BootstrapRoot::on_frame(ClientId client, Frame frame) {
  const auto message = static_cast<BootstrapMessage>(frame.argument);
  const Caller caller{client, std::move(frame.key)};
  const bool is_join = message == BootstrapMessage::join;
  if (!rank_of_.contains({client}) && !(is_join && caller.key.empty()))
    return listener_.close(client);
  heard_at_[client] = ticks();
  const auto member = rank_of_.find(caller);
  if (member == rank_of_.end()) {
    if (is_join) on_join(caller, decode<JoinRequest>(frame.value));
  } else if (message == BootstrapMessage::closed) {
    on_death(member->second);
  } else if (message == BootstrapMessage::report) {
    reports_[member->second] = std::move(frame.value);
  } else if (message == BootstrapMessage::who_is_missing) {
    send(caller, frame_of(BootstrapMessage::missing, encode_all(missing())));
  } else if (message == BootstrapMessage::failure) {
    fail(decode<PackedError>(frame.value).unpack());
  }
}

void BootstrapRoot::on_join(const Caller& caller, const JoinRequest& request) {
  const bool is_in_range = request.rank >= 0 && request.rank < attempt_.size;
  const bool is_repeat = is_in_range && has_joined_[request.rank];
  // A rank that has heard of the failure and is trying again must wait for rank 0's next try.
  if (is_repeat && failure_) {
    if (caller.key.empty()) listener_.close(caller.client);
    return;
  }

  if (const auto mismatch = check_request(request, attempt_.size, is_repeat)) fail(*mismatch);
  if (is_in_range && !is_repeat) {
    has_joined_[request.rank] = true;
    rank_of_[caller] = request.rank;
    if (const auto seen = listener_.address_of(caller.client))
      seen_addresses_[request.rank] = seen->host;
    show_as_joined(placeholder_, request.rank, request.process);
  }
  if (!failure_) return send(caller, frame_of(BootstrapMessage::welcome, encode(id_)));
  if (caller.key.empty())
    send(caller, frame_of(BootstrapMessage::failure, encode(PackedError(*failure_))));
}

void BootstrapRoot::on_close(ClientId client) {
  if (const auto member = rank_of_.find({client}); member != rank_of_.end())
    on_death(member->second);
}

void BootstrapRoot::on_death(int rank) {
  if (is_finished_) return;
  if (placeholder_ && !failure_) placeholder_->state_of(rank).presence = Presence::dead;
  fail(died_in_set_up(rank));
}

void BootstrapRoot::send(const Caller& caller, Frame frame) {
  frame.key = caller.key;
  listener_.send(caller.client, frame);
}

void BootstrapRoot::fail(const Error& error) {
  if (failure_) return;
  failure_ = error;
  if (placeholder_) {
    placeholder_->state_of(0).failure = PackedError(error);
    placeholder_->header().first_to_fail = 1;
  }
  const Frame news = frame_of(BootstrapMessage::failure, encode(PackedError(error)));
  for (const auto& [caller, rank] : rank_of_) {
    if (caller.key.empty()) send(caller, news);
  }
}

void BootstrapRoot::throw_if_failed() const {
  if (failure_) throw Error(*failure_);
}

// While some ranks have not even joined, they are the ones to name. A relay that has fallen
// silent is named in place of the ranks behind it.
std::vector<int> BootstrapRoot::missing() const {
  std::set<int> ranks;
  for (int rank = 0; rank < attempt_.size; ++rank) {
    if (!has_joined_[rank]) ranks.insert(rank);
  }
  if (ranks.empty()) {
    if (!reports_.contains(0)) ranks.insert(0);
    const int64_t silent_since = ticks() - (kTimeToAnswer / 2).count();
    for (const auto& [caller, rank] : rank_of_) {
      if (reports_.contains(rank)) continue;
      const bool is_silent = heard_at_.at(caller.client) < silent_since;
      if (is_silent) ranks.insert(rank_of_.at({caller.client}));
      if (!is_silent || expects_silent_relays_) ranks.insert(rank);
    }
  }
  return {ranks.begin(), ranks.end()};
}

}  // namespace unisono::internal
