// Joins the bootstrap root, and exchanges reports and answers with it.
#include "bootstrap/client.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "net/wire.hpp"
#include "shm/layout.hpp"

namespace unisono::internal {
namespace {

// A root that is running answers well within this.
constexpr Millis kTimeToAnswer{1000};

}  // namespace

std::unique_ptr<BootstrapClient> BootstrapClient::join(Attempt& attempt, Fd socket,
                                                       const Token& secret, int pid,
                                                       Millis time_to_greet) {
  auto self = std::make_unique<BootstrapClient>(
      attempt, Client(std::move(socket), to_hex(secret), kMaxBootstrapBytes));
  Client& connection = self->connection_;
  connection.send(frame_of(BootstrapMessage::join,
                           encode(JoinRequest{kProtocolVersion, attempt.rank, attempt.size, pid})));
  for (const Deadline greeting(time_to_greet);;) {
    self->receive(kBootstrapNap);
    if (self->failure_) throw Error(*self->failure_);
    if (self->id_) return self;
    // A stale address may now be another program's. Our request has not been sent to a listener
    // that has not accepted the secret, so leaving is safe.
    if (connection.has_ended() ||
        (connection.state() == Client::State::greeting && greeting.expired()))
      return nullptr;
    attempt.wait.check([] { return Absence{"connect", {0}, "it listens but does not answer"}; });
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
  if (failure_) return *failure_;
  connection_.send(frame_of(BootstrapMessage::failure, encode(PackedError(cause))));
  const bool may_wait = cause.code() != Code::aborted && std::ranges::count(cause.ranks(), 0) == 0;
  caught([&] { receive_until(may_wait ? kTimeToAnswer : kBootstrapNap, [] { return false; }); });
  return failure_.value_or(cause);
}

void BootstrapClient::receive(Millis longest) {
  std::optional<Frame> frame = connection_.receive(longest);
  if (!frame) return;
  const auto message = static_cast<BootstrapMessage>(frame->argument);
  if (message == BootstrapMessage::welcome) id_ = decode<Token>(frame->value);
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
  if (connection_.has_ended()) throw Error(Code::peer_lost, "connect: rank 0 died or exited", {0});
}

// If the root does not reply in time, rank 0 is reported as missing.
Absence BootstrapClient::ask_who_is_missing(const std::string& hint) {
  missing_.reset();
  connection_.send(frame_of(BootstrapMessage::who_is_missing));
  receive_until(kTimeToAnswer, [&] { return missing_ || answer_; });
  if (answer_) return {};
  throw_if_failed();
  std::vector<int> ranks = missing_.value_or(std::vector<int>());
  std::erase(ranks, attempt_.rank);
  return {"connect", ranks.empty() ? std::vector{0} : ranks, hint};
}

}  // namespace unisono::internal
