// The bootstrap as ranks other than 0 see it: one connection to the root, or to its relay.
#pragma once

#include <optional>

#include "bootstrap/bootstrap.hpp"
#include "bootstrap/relay.hpp"

namespace unisono::internal {

class BootstrapClient final : public Bootstrap {
 public:
  enum class Joining : uint8_t {
    welcome,
    closed,  // the other end leads to no live root of this set-up
    silent,  // the other end did not greet in time
  };

  BootstrapClient(Attempt& attempt, Connection connection);

  // Makes this rank the relay of its host.
  void relay(Fd socket, const Credentials& credentials) {
    relay_.emplace(std::move(socket), credentials, attempt_.rank, connection_);
  }

  // Asks the root to take this rank. Throws the failure of a root that has failed, and
  // `invalid_argument` if it has another key. `process` is as in JoinRequest.
  Joining join(ProcessId process, Millis time_to_greet);

  Token id() const override { return id_.value(); }
  std::string seen_address_of(int rank) override;
  std::string exchange(std::string report, Answer answer, const std::string& hint) override;
  void check(SupervisedWait::Describe describe) override;
  Error give_up(const Error& cause) override;

 private:
  void receive(Millis longest);
  void receive_until(Millis longest, FunctionRef<bool()> done);
  void throw_if_failed() const;
  Absence ask_who_is_missing(const std::string& hint);

  Attempt& attempt_;
  FrameStream connection_;
  std::optional<BootstrapRelay> relay_;
  int upstream_ = 0;            // the rank at the other end of the connection
  bool has_heartbeat_ = false;  // from the relay, since this rank asked who is missing
  // What the root has sent.
  std::optional<Token> id_;
  std::optional<std::string> answer_;
  std::optional<std::vector<int>> missing_;
  std::optional<Error> failure_;
};

}  // namespace unisono::internal
