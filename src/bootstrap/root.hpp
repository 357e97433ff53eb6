// Rank 0's side of the bootstrap. It serves the other ranks from the caller's thread.
#pragma once

#include <functional>
#include <map>
#include <tuple>

#include "bootstrap/bootstrap.hpp"
#include "net/address.hpp"
#include "net/listener.hpp"
#include "net/unix_socket.hpp"
#include "shm/segment.hpp"

namespace unisono::internal {

class BootstrapRoot final : public Bootstrap, private Listener::Handler {
 public:
  // Listens on the Unix socket that `credentials` name. Throws `invalid_argument` if another root
  // has that.
  BootstrapRoot(Attempt& attempt, const Credentials& credentials);

  // Also accepts ranks on `sockets`, which they reach at `addresses`.
  void listen_on_tcp(std::vector<Fd> sockets, std::vector<Address> addresses,
                     const Credentials& credentials);

  // `hook` runs now and then for as long as some rank has not joined.
  void while_joining(std::function<void()> hook) { while_joining_ = std::move(hook); }

  bool has_failed() const { return failure_.has_value(); }

  Token id() const override { return id_; }
  std::vector<Address> tcp_addresses() const override { return tcp_addresses_; }
  std::string seen_address_of(int rank) override { return seen_addresses_[rank]; }
  void finish() override;
  std::string exchange(std::string report, Answer answer, const std::string& hint) override;
  void check(SupervisedWait::Describe describe) override;
  void expect_silent_relays() override { expects_silent_relays_ = true; }
  Error give_up(const Error& cause) override;

 private:
  // Where a rank calls from: a connection, and the key of its frames if it is behind a relay.
  struct Caller {
    bool operator<(const Caller& other) const {
      return std::tie(client, key) < std::tie(other.client, other.key);
    }

    ClientId client;
    std::string key = {};
  };

  void on_frame(ClientId client, Frame frame) override;
  void on_close(ClientId client) override;
  // A root that is out of descriptors closes the ranks that it has told so, to tell the rest.
  bool may_drop(ClientId /*client*/) const override { return failure_.has_value(); }
  void on_join(const Caller& caller, const JoinRequest& request);
  void on_death(int rank);
  void send(const Caller& caller, Frame frame);

  void serve(SupervisedWait::Describe describe);
  void fail(const Error& error);
  void throw_if_failed() const;
  bool have_all_joined() const { return std::ssize(rank_of_) + 1 == attempt_.size; }
  std::vector<int> missing() const;

  Attempt& attempt_;
  Token id_ = random_token();
  Listener listener_;
  std::vector<Address> tcp_addresses_;
  std::map<int, std::string> seen_addresses_;
  std::function<void()> while_joining_;
  Deadline next_check_{kBootstrapNap};

  std::map<Caller, int> rank_of_;
  std::map<ClientId, int64_t> heard_at_;  // the ticks() of each connection's latest frame or answer
  std::vector<bool> has_joined_;
  std::map<int, std::string> reports_;  // of the current exchange, by rank
  int exchanges_ = 0;
  bool expects_silent_relays_ = false;
  bool is_finished_ = false;
  std::optional<Error> failure_;
  std::shared_ptr<Segment> placeholder_;
};

}  // namespace unisono::internal
