// The bootstrap as ranks other than 0 see it: one connection to the root.
#pragma once

#include <memory>

#include "bootstrap/bootstrap.hpp"
#include "net/client.hpp"

namespace unisono::internal {

class BootstrapClient final : public Bootstrap {
 public:
  // Asks the root at the other end of `socket` to take this rank. Returns null if that is no live
  // root of this set-up, and throws the failure of one that has failed. `pid` is as in JoinRequest.
  static std::unique_ptr<BootstrapClient> join(Attempt& attempt, Fd socket, const Token& secret,
                                               int pid, Millis time_to_greet);

  BootstrapClient(Attempt& attempt, Client connection)
      : attempt_(attempt), connection_(std::move(connection)) {}

  Token id() const override { return id_.value(); }
  std::string exchange(std::string report, Answer answer, const std::string& hint) override;
  void check(SupervisedWait::Describe describe) override;
  Error give_up(const Error& cause) override;

 private:
  void receive(Millis longest);
  void receive_until(Millis longest, FunctionRef<bool()> done);
  void throw_if_failed() const;
  Absence ask_who_is_missing(const std::string& hint);

  Attempt& attempt_;
  Client connection_;
  // What the root has sent.
  std::optional<Token> id_;
  std::optional<std::string> answer_;
  std::optional<std::vector<int>> missing_;
  std::optional<Error> failure_;
};

}  // namespace unisono::internal
