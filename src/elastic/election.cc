// The proposer's side of Paxos. tests/models/election.pml models the ballots.
#include "elastic/election.hpp"

#include <bit>

#include "core/scope_exit.hpp"
#include "elastic/request_broadcast.hpp"
#include "elastic/survivors.hpp"

namespace unisono::internal {
namespace {

// How long the ranks that have called shrink() may still take to agree, once the time-out has
// passed.
constexpr Millis kTimeToAgree{3000};
// A phase of a ballot ends when no reply has come for this long.
constexpr Millis kSilence{500};
constexpr Millis kPingEvery{100};

class Election {
 public:
  Election(Member& member, FailureDetector& detector, Acceptor& acceptor, Acceptors& acceptors,
           const Options& options)
      : member_(member),
        detector_(detector),
        acceptor_(acceptor),
        acceptors_(acceptors),
        options_(options),
        gone_(acceptor.gone()),
        rank_(member.rank()),
        size_(member.size()),
        wait_(rank_, options.timeout, options),
        head_start_(head_start_of_others(member, gone_)),
        dead_(gone_.ranks.begin(), gone_.ranks.end()),
        electorate_(size_ - dead_.size()) {}

  // Returns the decided value, or no survivors if this rank knows only that it is not one.
  std::string run() {
    while (true) {
      const bool follows = acceptor_.has_lower_proposer() || !head_start_.expired();
      if (auto value = acceptor_.value(Millis(follows ? 10 : 0))) return *value;
      if (is_left_out()) return "";
      note_departures();
      check_lists();
      check_time();
      if (acceptor_.has_lower_proposer()) {
        pings_.reset();
        head_start_.restart();
      } else if (!follows && ping_ranks()) {
        run_ballot();
      }
    }
  }

 private:
  // How long this rank waits before it starts to propose. The wait grows with the number of lower
  // ranks that remain, so that proposers seldom compete.
  static Millis head_start_of_others(const Member& member, const GoneList& gone) {
    unsigned before = 0;
    for (int rank = 0; rank < member.rank(); ++rank)
      before += member.is_gone(rank) || gone.names(rank) ? 0 : 1;
    return Millis(50) * std::bit_width(before);
  }

  bool is_left_out() {
    return std::ranges::any_of(detector_.left_out_by(),
                               [&](int rank) { return !gone_.names(rank); });
  }

  void note_departures() {
    member_.check_lifelines();
    for (const Departure& departure : detector_.ledger().departures()) {
      if (departure.last_commitment < 0 || !dead_.insert(departure.rank).second) continue;
      if (static_cast<Commitment>(departure.last_commitment) == Commitment::member) {
        --electorate_;
      } else {
        lost_voters_.push_back(departure.rank);
      }
      answered_.erase(departure.rank);
      present_.erase(departure.rank);
      if (pings_) pings_->give_up(departure.rank);
    }
  }

  // Runs `broadcast` until all have replied or ended, or until a silence.
  void finish(RequestBroadcast& broadcast, RequestBroadcast::OnReply on_reply) {
    for (Deadline silence(kSilence); !broadcast.is_done() && !silence.expired();) {
      broadcast.advance([&](int rank, PaxosReply& reply) {
        silence.restart();
        on_reply(rank, reply);
      });
      note_departures();
      for (const int rank : dead_) broadcast.give_up(rank);
    }
  }

  std::vector<int> absent() const {
    if (!pings_) return acceptor_.missing();
    std::vector<int> ranks;
    for (int rank = 0; rank < size_; ++rank) {
      if (!dead_.contains(rank) && !present_.contains(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  // Throws if a rank that this one has not named passes another list. A proposer first tells all
  // the ranks that it can reach, which would otherwise take it for dead once it has ended.
  void check_lists() {
    if (!conflict_) conflict_ = acceptor_.conflict();
    if (!conflict_) return;
    const GoneList other = *conflict_;
    if (pings_) {
      RequestBroadcast news(acceptors_, {PaxosRequest::Kind::conflict, gone_, 0,
                                         encode(other.caller) + encode_all(other.ranks)});
      for (int rank = 0; rank < size_; ++rank) {
        if (!dead_.contains(rank)) news.ask(rank);
      }
      finish(news, [](int /*rank*/, PaxosReply& /*reply*/) {});
    }
    throw gone_.conflict_error(other);
  }

  void check_time() {
    if (is_interrupted(options_)) throw interruption(rank_);
    if (grace_period_ && grace_period_->has_expired()) {
      std::vector<int> ranks = absent();
      ranks.insert(ranks.end(), lost_voters_.begin(), lost_voters_.end());
      std::ranges::sort(ranks);
      throw no_majority_error(rank_, ranks);
    }
    if (grace_period_) return;
    wait_.check_deadline([&] { return Absence{"shrink", absent()}; });
    if (wait_.deadline().left() > Millis(0)) return;
    grace_period_.emplace(kTimeToAgree);
    acceptor_.set_overdue();
  }

  bool is_majority(size_t ranks) const { return 2 * ranks > electorate_; }

  void on_reply(int rank, const PaxosReply& reply) {
    for (const Departure& departure : reply.departures) {
      if (departure.last_commitment >= 0) detector_.ledger().record(departure);
    }
    present_.erase(rank);
    if (dead_.contains(rank)) return;
    if (reply.gone != gone_.ranks) return void(conflict_ = {rank, reply.gone});
    answered_.insert(rank);
    if (!reply.contact.empty()) present_.insert(rank);
    is_overdue_ |= reply.state.is_overdue != 0 && !reply.contact.empty();
    highest_ballot_ = std::max(highest_ballot_, reply.state.promised);
    if (reply.state.decided != 0 && !reply.value.empty()) acceptor_.learn(reply.value);
  }

  // Pings every rank that is not known to be dead, and takes the replies. Returns whether a ballot
  // can start.
  bool ping_ranks() {
    if (!pings_ || next_ping_.expired()) {
      constexpr size_t kMostNamed = 1024;
      next_ping_.restart();
      if (!pings_) pings_.emplace(acceptors_, PaxosRequest{PaxosRequest::Kind::ping, gone_});
      std::vector<std::string> missing;
      for (const int rank : absent()) missing.push_back(encode(rank));
      missing.resize(std::min(missing.size(), kMostNamed));
      pings_->set_request({PaxosRequest::Kind::ping, gone_, 0, bundle(missing)});
      for (int rank = 0; rank < size_; ++rank) {
        if (!dead_.contains(rank)) pings_->ask(rank);
      }
    }
    pings_->advance([&](int rank, const PaxosReply& reply) { on_reply(rank, reply); });
    const bool all_heard = std::cmp_equal(answered_.size() + dead_.size(), size_);
    return (all_heard || is_overdue_) && !conflict_ && is_majority(present_.size()) &&
           !acceptor_.value();
  }

  // Sends `request` to the ranks that have answered a ping. Returns the replies that support its
  // ballot, or none if they are not a quorum.
  std::map<int, PaxosReply> run_phase(const PaxosRequest& request) {
    RequestBroadcast broadcast(acceptors_, request);
    for (const int rank : answered_) broadcast.ask(rank);
    std::map<int, PaxosReply> votes;
    finish(broadcast, [&](int rank, PaxosReply& reply) {
      on_reply(rank, reply);
      if (reply.state.decided == 0 && reply.state.promised == request.ballot)
        votes[rank] = std::move(reply);
    });
    if (!is_majority(votes.size())) votes.clear();
    return votes;
  }

  // Chooses the value to propose, if any. A value that some acceptor has accepted may already be
  // decided, so the one with the highest ballot must be kept.
  std::optional<std::string> choose_value(const std::map<int, PaxosReply>& promises) const {
    if (promises.empty()) return std::nullopt;
    const PaxosReply* latest = &promises.begin()->second;
    std::vector<std::string> rows;
    for (const auto& [rank, reply] : promises) {
      if (reply.state.accepted > latest->state.accepted) latest = &reply;
      if (!reply.contact.empty()) rows.push_back(encode(rank) + reply.contact);
    }
    if (latest->state.accepted != 0) return latest->value;
    // A rank that did not reply to `prepare` may only be slow, so it is not left out before the
    // time-out.
    bool is_whole = true;
    for (int rank = 0; rank < size_; ++rank)
      is_whole &= is_overdue_ || promises.contains(rank) || dead_.contains(rank);
    return is_whole && is_majority(rows.size()) ? std::optional(bundle(rows)) : std::nullopt;
  }

  void run_ballot() {
    // The rank is part of the ballot number, so no two proposers use the same number.
    const uint64_t ballot = (((highest_ballot_ / kMaxRanks) + 1) * kMaxRanks) + rank_;
    highest_ballot_ = ballot;
    const std::optional<std::string> value =
        choose_value(run_phase({PaxosRequest::Kind::prepare, gone_, ballot}));
    if (!value || run_phase({PaxosRequest::Kind::accept, gone_, ballot, *value}).empty()) return;
    acceptor_.learn(*value);
    run_phase({PaxosRequest::Kind::decide, gone_, ballot, *value});
  }

  Member& member_;
  FailureDetector& detector_;
  Acceptor& acceptor_;
  Acceptors& acceptors_;
  const Options& options_;
  const GoneList& gone_;
  int rank_;
  int size_;
  SupervisedWait wait_;
  std::optional<WaitDeadline> grace_period_;
  Deadline head_start_;

  std::optional<RequestBroadcast> pings_;  // set while this rank is the proposer
  Deadline next_ping_{kPingEvery};
  std::set<int> answered_;
  std::set<int> present_;  // the ranks in `answered_` that have not withdrawn
  std::set<int> dead_;     // known to have ended, or named as gone
  size_t electorate_;
  std::vector<int> lost_voters_;  // the dead that stay in the electorate
  std::optional<GoneList> conflict_;
  bool is_overdue_ = false;  // whether the time-out of a present rank has passed
  uint64_t highest_ballot_ = 0;
};

}  // namespace

Successor elect_survivors(Member& member, Network& network, std::shared_ptr<Acceptor>& acceptor,
                          const GoneList& gone, const Options& options) {
  const int rank = member.rank();
  FailureDetector& detector = network.detector();
  // A rank without an endpoint still starts its acceptor, which tells the others not to wait.
  std::optional<Endpoint> endpoint;
  auto no_endpoint = caught(
      [&] { endpoint.emplace(network.open_endpoint(rank, {rank, options.timeout, options})); });
  // A rank whose link stays down is left out, as is any that cannot reach the others.
  if (no_endpoint && no_endpoint->code() == Code::timeout)
    no_endpoint = Error(Code::aborted, no_endpoint->what());
  const auto no_acceptor = caught([&] {
    const Contact own = Contact::from_wire(network.contacts()[rank]);
    acceptor.reset();
    acceptor = std::make_shared<Acceptor>(
        network.take_acceptor_sockets(), own.credentials(Contact::Service::election, network.key()),
        gone, endpoint ? endpoint->contact.to_wire() : "", detector);
  });
  if (const auto& cause = no_endpoint ? no_endpoint : no_acceptor)
    throw blame("shrink", rank, *cause);
  const ScopeExit afterwards([&] { acceptor->withdraw(); });

  std::string decision;
  if (const auto error = caught([&] {
        Acceptors acceptors{network.contacts(), network.key()};
        decision = Election(member, detector, *acceptor, acceptors, options).run();
      })) {
    const bool is_worded = error->code() == Code::aborted || error->code() == Code::mismatch;
    throw is_worded ? *error : blame("shrink", rank, *error);
  }
  std::map<int, std::string> contacts;
  for (const std::string& row : unbundle(decision))
    contacts[decode<int>(row)] = row.substr(sizeof(int));
  if (!contacts.contains(rank)) throw left_out_error(rank);

  Successor next{std::move(*endpoint)};
  for (auto& [old, contact] : contacts) {
    next.parent_ranks.push_back(old);
    next.contacts.push_back(std::move(contact));
  }
  detector.tell_left_out(next.parent_ranks);
  return next;
}

}  // namespace unisono::internal
