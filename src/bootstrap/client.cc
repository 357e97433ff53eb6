// Joins the bootstrap root, and exchanges reports and answers with it.
#include "bootstrap/client.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "net/wire.hpp"
#include "shm/layout.hpp"

namespace unisono::internal {

BootstrapClient::BootstrapClient(Attempt& attempt, Connection connection)
    : attempt_(attempt), connection_(std::move(connection), kMaxBootstrapBytes) {}

std::string BootstrapClient::seen_address_of(int rank) {
  const std::optional<Address> root = Address::remote_end(connection_.connection().socket());
  return rank == 0 && root ? root->host : "";
}

BootstrapClient::Joining BootstrapClient::join(ProcessId process, Millis time_to_greet) {
  connection_.send(
      frame_of(BootstrapMessage::join,
               encode(JoinRequest{kProtocolVersion, attempt_.rank, attempt_.size, process})));
  for (const Deadline greeting(time_to_greet);;) {
    receive(kBootstrapNap);
    if (failure_) throw Error(*failure_);
    if (id_) return Joining::welcome;
    if (upstream_ != 0) throw_if_failed();
    if (connection_.proof() == Connection::Proof::denied)
      reject("connect: {}", describe_denial("this process", "another rank of its host"));
    if (connection_.has_ended()) return Joining::closed;
    // A stale address may now be another program's. Our request has not been sent to a listener
    // that has not proved itself, so leaving is safe.
    if (connection_.proof() == Connection::Proof::pending && greeting.expired())
      return Joining::silent;
    attempt_.wait.check([&] {
      const std::string why = "it listens but does not answer";
      return upstream_ == 0 ? Absence{"connect", {0}, why} : ask_who_is_missing(why);
    });
  }
}

std::string BootstrapClient::exchange(std::string report, Answer /*answer*/,
                                      const std::string& hint) {
  connection_.send(frame_of(BootstrapMessage::report, std::move(report)));
  while (!answer_) {
    throw_if_failed();
    receive(kBootstrapNap);
    if (!answer_) attempt_.wait.check([&] { return ask_who_is_missing(hint); });
  }
  return std::exchange(answer_, std::nullopt).value();
}

void BootstrapClient::check(SupervisedWait::Describe describe) {
  receive(Millis(0));
  throw_if_failed();
  attempt_.wait.check(describe);
}

// The root broadcasts the first failure, also to the rank that sent it, so all ranks throw the same
// error.
Error BootstrapClient::give_up(const Error& cause) {
  if (!failure_) {
    connection_.send(frame_of(BootstrapMessage::failure, encode(PackedError(cause))));
    const auto leads_to_root = [&](int rank) { return rank == 0 || rank == upstream_; };
    const bool may_wait =
        cause.code() != Code::aborted && std::ranges::none_of(cause.ranks(), leads_to_root);
    caught([&] { receive_until(may_wait ? kTimeToAnswer : kBootstrapNap, [] { return false; }); });
  }
  Error first = failure_.value_or(cause);
  if (relay_) relay_->fail(first);
  return first;
}

void BootstrapClient::receive(Millis longest) {
  std::optional<Frame> frame = relay_ ? relay_->receive(longest) : connection_.receive(longest);
  if (!frame) return;
  if (!frame->key.empty()) upstream_ = decode<int>(frame->key);
  const auto message = static_cast<BootstrapMessage>(frame->argument);
  if (message == BootstrapMessage::welcome) id_ = decode<Token>(frame->value);
  if (message == BootstrapMessage::heartbeat) has_heartbeat_ = true;
  if (message == BootstrapMessage::missing) missing_ = decode_all<int>(frame->value);
  if (message == BootstrapMessage::failure) failure_ = decode<PackedError>(frame->value).unpack();
  if (message == BootstrapMessage::answer) answer_ = std::move(frame->value);
}

// Receives until `done()`, a failure, the end of the connection, or the end of `longest`.
void BootstrapClient::receive_until(Millis longest, FunctionRef<bool()> done) {
  const Deadline deadline(longest);
  while (!done() && !failure_ && !connection_.has_ended() && !deadline.expired())
    receive(kBootstrapNap);
}

void BootstrapClient::throw_if_failed() const {
  if (failure_) throw Error(*failure_);
  if (connection_.has_ended()) throw died_in_set_up(upstream_);
}

// If the root does not reply in time, rank 0 is reported as missing, or a relay that is silent too.
Absence BootstrapClient::ask_who_is_missing(const std::string& hint) {
  missing_.reset();
  has_heartbeat_ = false;
  connection_.send(frame_of(BootstrapMessage::who_is_missing));
  receive_until(kTimeToAnswer, [&] { return missing_ || answer_; });
  if (answer_) return {};
  throw_if_failed();
  std::vector<int> ranks = missing_.value_or(std::vector<int>());
  std::erase(ranks, attempt_.rank);
  if (ranks.empty()) ranks = {has_heartbeat_ ? 0 : upstream_};
  return {"connect", ranks, hint};
}

}  // namespace unisono::internal
