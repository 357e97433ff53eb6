// How ranks talk before they have a group: all talk to the bootstrap root, rank 0. The ranks of its
// host do so over a Unix socket. Each other host has one TCP connection, which its ranks share
// through a BootstrapRelay.
//
// Set-up is a series of exchanges. In each, every rank sends the root a report, and the root sends
// every rank an answer. A rank that fails tells the root, which tells everyone the first failure. A
// connection that ends fails the set-up.
#pragma once

#include <string>
#include <vector>

#include <fmt/format.h>

#include "bootstrap/attempt.hpp"
#include "core/token.hpp"
#include "net/frame.hpp"

namespace unisono::internal {

// One rank's interface to the exchanges, on the root or on a client. For one thread.
class Bootstrap {
 public:
  using Texts = std::vector<std::string>;
  // Runs on the root alone: makes an answer for each rank from the reports of all.
  using Answer = FunctionRef<Texts(const Texts& reports)>;

  Bootstrap() = default;
  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;
  virtual ~Bootstrap() = default;

  // The same on all ranks of this set-up, and on no others.
  virtual Token id() const = 0;

  // Where the root listens on TCP, if it does. Only the root knows.
  virtual std::vector<Address> tcp_addresses() const { return {}; }

  // The IP address at the other end of this rank's connection to `rank`, or the empty text. NAT may
  // make it one that `rank` does not know itself.
  virtual std::string seen_address_of(int rank) = 0;

  // After the last exchange: waits until the other hosts have its answers.
  virtual void finish() {}

  // Waits for all ranks, and returns this one's answer. A time-out names the missing ranks, and
  // adds `hint`.
  virtual std::string exchange(std::string report, Answer answer, const std::string& hint) = 0;

  // From now on a relay may wait for the ranks of its host, and be silent meanwhile. So a time-out
  // names those ranks as well. Only the root acts on this.
  virtual void expect_silent_relays() {}

  // For any other wait during set-up: throws if a rank has failed, and as SupervisedWait::check.
  virtual void check(SupervisedWait::Describe describe) = 0;

  // Tells the other ranks of `cause`. Returns the set-up's first failure, which may be another's.
  virtual Error give_up(const Error& cause) = 0;
};

// ---- On the wire.

enum class BootstrapMessage : uint32_t {
  join,            // to the root: a JoinRequest
  failure,         // either way: a PackedError
  welcome,         // from the root: the set-up's id
  report,          // to the root
  answer,          // from the root
  who_is_missing,  // to the root, from a rank that is about to warn or time out
  missing,         // from the root: the ranks that have not reported
  closed,          // from a relay: the connection of a rank behind it has closed
  heartbeat,       // from a relay, either way: it is running
};

// A frame's key is empty, except for the ranks behind a relay. Between the relay and the root, the
// key tells those ranks apart. From the relay to such a rank, it holds the relay's own rank.

// This struct and the first two messages never change, so that two releases can tell that they
// differ.
struct JoinRequest {
  uint32_t version;
  int32_t rank;
  int32_t size;
  ProcessId process;  // none over TCP
};

inline Frame frame_of(BootstrapMessage message, std::string body = {}) {
  return {.kind = Frame::Kind::message,
          .value = std::move(body),
          .argument = static_cast<uint32_t>(message)};
}

inline Error died_in_set_up(int rank) {
  return {Code::peer_lost,
          fmt::format("connect: rank {} died or exited, or its connection broke", rank),
          {rank}};
}

inline constexpr size_t kMaxBootstrapBytes = 1 << 20;

// How long a wait on a socket goes between looks at its deadline and at interrupts.
inline constexpr Millis kBootstrapNap{10};

// A root or a relay that is running answers well within this.
inline constexpr Millis kTimeToAnswer{1000};

}  // namespace unisono::internal
