// Where the ranks of several hosts meet: a TCP store that rank 0 serves for one set-up, so that it
// holds no stale keys. They go through phases. In each, every rank writes a report, and rank 0
// reads them all and writes every rank an answer. The work is linear in the ranks.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <unisono/store.hpp>

#include "bootstrap/handshake.hpp"
#include "multihost/fault/liveness.hpp"
#include "net/address.hpp"

namespace unisono::internal {

// For one thread.
class Hall {
 public:
  using Texts = std::vector<std::string>;

  // How long rank 0 stays for ranks that may never come.
  static constexpr Millis kBriefStay{2000};

  // For rank 0. ProgressEngine 0 picks a free one.
  static Hall open(Attempt& attempt, const Address& address, const Token& secret);
  // For the others. Nothing if it does not answer, or is that of a set-up which we have been to.
  static std::optional<Hall> enter(Attempt& attempt, const Address& address, const Token& secret);

  const Address& address() const { return address_; }
  // The same for all who enter, and for nobody else.
  const Token& id() const { return id_; }

  // The next phase. If `report` or `answer`, which runs on rank 0, throws, all ranks throw that
  // cause.
  std::string confer(FunctionRef<std::string()> report, FunctionRef<Texts(const Texts&)> answer);

  // For work between phases that waits for `ranks`: throws when it is time to give up.
  void check(const std::vector<int>& ranks, const std::string& detail);

  // Tells the others, and throws the first error that any rank has told of. Rank 0 first stays for
  // them to hear it: briefly if `some_have_left`, or if the error suggests that some will never
  // come.
  [[noreturn]] void give_up(const Error& error, bool some_have_left = false);

  // After the last phase: tells rank 0 that we need the hall no more.
  void sign_out();
  // For rank 0: waits until all but the `lost` ranks have signed out or given up.
  void stay_open(Millis longest, std::span<const int> lost = {});

 private:
  Hall(Attempt& attempt, Address address, const Token& secret);

  std::optional<std::string> read(const std::string& key, Millis wait = {});
  void write(const std::string& key, std::string_view value);
  void persist(FunctionRef<void()> request);
  std::string key_of(std::string_view what, int rank) const;
  void throw_if_failed();
  std::vector<int> find_the_dead();
  Texts collect(std::string own);
  std::string await_answer();

  Attempt* attempt_;
  Address address_;
  std::unique_ptr<TcpStoreServer> server_;
  std::shared_ptr<Store> store_;
  Token id_{};
  int phase_ = 0;
  std::unique_ptr<LivenessListener> tripwire_;
  std::map<int, LivenessProbe> lookouts_;
  Deadline next_watch_{Millis(400)};
};

}  // namespace unisono::internal
