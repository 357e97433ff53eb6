// The other ranks' side of the handshake.
#include "bootstrap/handshake.hpp"
#include "bootstrap/host_backend.hpp"
#include "core/backoff.hpp"
#include "net/socket.hpp"

namespace unisono::internal {
namespace {

struct Admission {
  Fd socket;
  Welcome welcome = {};
  Fd memory = {};
};

// Nothing if nobody listens, or if the listener hangs up.
std::optional<Admission> knock(Attempt& attempt, const JoinToken& token) {
  Admission admission{call_at(token.name)};
  const Hello hello{token.secret, kProtocolVersion, attempt.rank, attempt.size};
  if (!admission.socket || !send_message(admission.socket, hello)) return std::nullopt;
  while (true) {
    const Reception reception =
        receive_message(admission.socket, admission.welcome, &admission.memory);
    if (reception == Reception::whole) return admission;
    if (reception == Reception::broken) return std::nullopt;
    attempt.check([] { return Absence{"connect", {0}, "it listens but does not answer"}; });
    await_socket(admission.socket, POLLIN, Deadline(kSetUpNap));
  }
}

Admission find_leader(Attempt& attempt, FunctionRef<std::optional<JoinToken>()> look_up) {
  for (Backoff backoff;; backoff.pause()) {
    const std::optional<JoinToken> token = look_up();
    if (auto admission = token ? knock(attempt, *token) : std::nullopt) {
      return std::move(*admission);
    }
    attempt.check([&] {
      return Absence{"connect",
                     {0},
                     token ? "it has not started, or is on another host. Those need a store, "
                             "or CliqueId::create_across_hosts()"
                           : "it has not written to the store"};
    });
  }
}

void await_seal(Attempt& attempt, Member& member) {
  const auto patrol = [&] {
    const auto gave_up = caught([&] {
      member.check_lifelines_in_turn();
      std::vector<int> gone = member.ranks_that_are(Presence::dead);
      if (gone.empty() && member.is_gone(0)) gone = {0};
      if (!gone.empty()) throw member.loss("connect", gone);
      attempt.check([&] {
        const std::vector<int> absent = member.ranks_that_are(Presence::absent);
        return Absence{"connect", absent.empty() ? std::vector{0} : absent};
      });
    });
    // A rank that went after the seal did nothing wrong.
    if (gave_up && !member.sealed()) member.fail(*gave_up);
  };
  await(
      member.segment().header().bell, Spin::no, [&] { return member.sealed() || member.failed(); },
      patrol);
  if (!member.sealed()) throw member.failure();
}

}  // namespace

std::unique_ptr<LocalBackend> join_group(Attempt& attempt,
                                         FunctionRef<std::optional<JoinToken>()> look_up) {
  Admission admission = find_leader(attempt, look_up);
  if (admission.welcome.report.failed != 0) throw admission.welcome.report.error.unpack();

  std::unique_ptr<LocalBackend> backend;
  const auto cause = attempt.refusal ? attempt.refusal : caught([&] {
    backend = std::make_unique<LocalBackend>(
        Segment::open(admission.welcome.spec, std::move(admission.memory)), attempt.rank,
        attempt.options);
  });
  if (cause) {
    const Error error = blame("connect", attempt.rank, *cause);
    send_message(admission.socket, Report{1, PackedError(error)});
    throw Error(error);
  }
  send_message(admission.socket, Report{});
  admission.socket = {};
  await_seal(attempt, backend->member());
  backend->start();
  return backend;
}

}  // namespace unisono::internal
