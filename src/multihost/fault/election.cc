#include "multihost/fault/election.hpp"

#include <bit>

#include "multihost/fault/request_broadcast.hpp"
#include "shm/survivors.hpp"

namespace unisono::internal {
namespace {

// Past the time-out, how long those who have come get to agree.
constexpr Millis kTimeToAgree{3000};
// A step of a ballot ends when no reply has come for this long.
constexpr Millis kSilence{500};
constexpr Millis kRollCallEvery{100};

class Election {
 public:
  Election(const Member& member, Acceptor& acceptor, std::span<const AcceptorAddress> boxes,
           const Options& options)
      : acceptor_(acceptor),
        boxes_(boxes),
        options_(options),
        rank_(member.rank()),
        size_(member.size()),
        wait_(rank_, options.timeout, options),
        head_start_(head_start_of_others(member)) {}

  std::string run() {
    while (true) {
      const bool follows = acceptor_.is_led() || !head_start_.expired();
      if (auto value = acceptor_.value(Millis(follows ? 10 : 0))) return *value;
      check_time();
      if (acceptor_.is_led()) {
        roll_.reset();
        head_start_.restart();
      } else if (!follows && find_stragglers()) {
        hold_ballot();
      }
    }
  }

 private:
  // The fewer ranks there are before ours, the sooner we step in. Proposers then seldom clash.
  static Millis head_start_of_others(const Member& member) {
    unsigned before = 0;
    for (int rank = 0; rank < member.rank(); ++rank) before += member.is_gone(rank) ? 0 : 1;
    return Millis(50) * std::bit_width(before);
  }

  std::vector<int> absent() const {
    if (!roll_) return acceptor_.missing();
    std::vector<int> ranks;
    for (int rank = 0; rank < size_; ++rank) {
      if (!dead_.contains(rank) && !present_.contains(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  void check_time() {
    if (is_interrupted(options_)) throw interruption(rank_);
    if (overtime_ && overtime_->expired()) throw no_majority(rank_, absent());
    if (overtime_) return;
    wait_.check_deadline([&] { return Absence{"shrink", absent()}; });
    if (!wait_.deadline().expired()) return;
    overtime_.emplace(kTimeToAgree);
    acceptor_.set_overdue();
  }

  bool is_majority(size_t ranks) const { return 2 * ranks > size_ - dead_.size(); }

  void take_note(int rank, const PaxosReply* reply) {
    present_.erase(rank);
    if (reply == nullptr) return void(dead_.insert(rank));
    answered_.insert(rank);
    if (!reply->contact.empty()) present_.insert(rank);
    is_overdue_ |= reply->state.is_overdue != 0 && !reply->contact.empty();
    highest_ballot_ = std::max(highest_ballot_, reply->state.promised);
    if (reply->state.decided != 0 && !reply->value.empty()) acceptor_.learn(reply->value);
  }

  // Returns whether it is time for a ballot.
  bool find_stragglers() {
    if (!roll_ || next_roll_.expired()) {
      constexpr size_t kMostNamed = 1024;
      next_roll_.restart();
      if (!roll_) roll_.emplace(boxes_, PaxosRequest{PaxosRequest::Kind::roll_call, rank_});
      std::vector<std::string> missing;
      for (const int rank : absent()) missing.push_back(encode(rank));
      missing.resize(std::min(missing.size(), kMostNamed));
      roll_->set_request({PaxosRequest::Kind::roll_call, rank_, 0, bundle(missing)});
      for (int rank = 0; rank < size_; ++rank) {
        if (!dead_.contains(rank)) roll_->ask(rank);
      }
    }
    roll_->advance([&](int rank, const PaxosReply* reply) { take_note(rank, reply); });
    std::erase_if(answered_, [&](int rank) { return dead_.contains(rank); });
    const bool all_heard = std::cmp_equal(answered_.size() + dead_.size(), size_);
    return (all_heard || is_overdue_) && is_majority(present_.size()) && !acceptor_.value();
  }

  // The replies of those who stand by the request's ballot, or none if they are no quorum. Only
  // earlier deaths count: a rank that dies meanwhile may have voted for a rival since our first
  // replies came.
  std::map<int, PaxosReply> put(const PaxosRequest& request) {
    const size_t living = size_ - dead_.size();
    RequestBroadcast canvass(boxes_, request);
    for (const int rank : answered_) canvass.ask(rank);
    std::map<int, PaxosReply> ayes;
    for (Deadline silence(kSilence); !canvass.is_done() && !silence.expired();) {
      canvass.advance([&](int rank, PaxosReply* reply) {
        silence.restart();
        take_note(rank, reply);
        if (reply != nullptr && reply->state.decided == 0 &&
            reply->state.promised == request.ballot)
          ayes[rank] = std::move(*reply);
      });
    }
    if (2 * ayes.size() <= living) ayes.clear();
    return ayes;
  }

  // A value that anyone has accepted may have been decided, so the latest such one stands.
  std::optional<std::string> draft(const std::map<int, PaxosReply>& promises) const {
    if (promises.empty()) return std::nullopt;
    const PaxosReply* latest = &promises.begin()->second;
    std::vector<std::string> rows;
    for (const auto& [rank, reply] : promises) {
      if (reply.state.accepted > latest->state.accepted) latest = &reply;
      if (!reply.contact.empty()) rows.push_back(encode(rank) + reply.contact);
    }
    if (latest->state.accepted != 0) return latest->value;
    // One that has just fallen silent may be slow, and still has until the time-out.
    const bool is_whole = is_overdue_ || std::cmp_equal(promises.size() + dead_.size(), size_);
    return is_whole && is_majority(rows.size()) ? std::optional(bundle(rows)) : std::nullopt;
  }

  void hold_ballot() {
    // No two ranks use the same number.
    const uint64_t ballot = (((highest_ballot_ / kMaxRanks) + 1) * kMaxRanks) + rank_;
    highest_ballot_ = ballot;
    const std::optional<std::string> value =
        draft(put({PaxosRequest::Kind::prepare, rank_, ballot}));
    if (!value || put({PaxosRequest::Kind::accept, rank_, ballot, *value}).empty()) return;
    acceptor_.learn(*value);
    put({PaxosRequest::Kind::decide, rank_, ballot, *value});
  }

  Acceptor& acceptor_;
  std::span<const AcceptorAddress> boxes_;
  const Options& options_;
  int rank_;
  int size_;
  SupervisedWait wait_;
  std::optional<Deadline> overtime_;
  Deadline head_start_;

  std::optional<RequestBroadcast> roll_;  // while we are the proposer
  Deadline next_roll_{kRollCallEvery};
  std::set<int> answered_;
  std::set<int> present_;  // those of them that have not given up
  std::set<int> dead_;
  bool is_overdue_ = false;  // for one that is present
  uint64_t highest_ballot_ = 0;
};

}  // namespace

std::map<int, std::string> elect_survivors(const Member& member, Acceptor& acceptor,
                                           std::span<const AcceptorAddress> boxes,
                                           const Options& options) {
  std::map<int, std::string> contacts;
  for (const std::string& row : unbundle(Election(member, acceptor, boxes, options).run()))
    contacts[decode<int>(row)] = row.substr(sizeof(int));
  if (!contacts.contains(member.rank())) throw left_out(member.rank());
  return contacts;
}

}  // namespace unisono::internal
