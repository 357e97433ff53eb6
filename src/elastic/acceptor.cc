// The acceptor's side of Paxos: promises, accepted values and the decision.
#include "elastic/acceptor.hpp"

namespace unisono::internal {
namespace {

// After this long without a request, the proposer counts as lost.
constexpr Millis kProposerLease{1000};

}  // namespace

Acceptor::Acceptor(std::vector<Fd> sockets, const Credentials& credentials, GoneList gone,
                   std::string contact, FailureDetector& detector)
    : gone_(std::move(gone)),
      detector_(detector),
      record_{.contact = std::move(contact)},
      server_(std::move(sockets), credentials, kMaxPaxosBytes, [this](std::string_view request) {
        return answer(PaxosRequest::from_wire(request)).to_wire();
      }) {}

PaxosReply Acceptor::answer(PaxosRequest request) {
  if (request.kind == PaxosRequest::Kind::conflict && request.from.ranks == gone_.ranks) {
    request.from = {decode<int>(request.text), decode_all<int>(request.text.substr(sizeof(int)))};
  }
  if (request.from.ranks != gone_.ranks) {
    const std::scoped_lock lock(mutex_);
    if (gone_.conflicts_with(request.from)) conflict_ = std::move(request.from);
    return {.gone = gone_.ranks};
  }

  if (request.kind == PaxosRequest::Kind::decide) learn(request.text);
  const std::scoped_lock lock(mutex_);
  PaxosReply::State& state = record_.state;
  const bool is_from_lower = request.from.caller < gone_.caller;
  if (is_from_lower) proposer_lease_.emplace(kProposerLease);
  if (request.kind == PaxosRequest::Kind::ping && is_from_lower) {
    missing_.clear();
    for (const std::string& rank : unbundle(request.text)) missing_.push_back(decode<int>(rank));
  }
  if (state.decided == 0 && request.ballot != 0 && request.ballot >= state.promised) {
    announce_vote();
    state.promised = request.ballot;
    if (request.kind == PaxosRequest::Kind::accept) {
      state.accepted = request.ballot;
      record_.value = std::move(request.text);
    }
  }
  // A value is long, so a reply carries it only to a proposer that may lack it.
  const bool sends_value = state.decided != 0 ? request.kind != PaxosRequest::Kind::decide
                                              : request.kind == PaxosRequest::Kind::prepare;
  return {state, record_.contact, sends_value ? record_.value : "", gone_.ranks,
          request.kind == PaxosRequest::Kind::ping ? detector_.ledger().departures()
                                                   : std::vector<Departure>()};
}

// Under the lock.
void Acceptor::announce_vote() {
  if (!has_voted_) detector_.announce(Commitment::voted);
  has_voted_ = true;
}

std::optional<GoneList> Acceptor::conflict() {
  const std::scoped_lock lock(mutex_);
  return conflict_;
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

bool Acceptor::has_lower_proposer() {
  const std::scoped_lock lock(mutex_);
  return proposer_lease_ && !proposer_lease_->expired();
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
