// The backend for host memory, which connect, split and shrink all produce. The ranks of one host,
// threads or processes, share a segment. If the group spans hosts, a Network joins them.
//
// It is built in steps, and all ranks of a host finish one before any starts the next: the
// constructor, start(), and across hosts connect_hosts() and Network::await_witnesses().
#pragma once

#include <memory>
#include <vector>

#include "core/backend.hpp"
#include "core/steps.hpp"
#include "multihost/network.hpp"
#include "shm/ring_mailbox.hpp"
#include "shm/symmetric/window.hpp"

namespace unisono::internal {

class Acceptor;

class HostBackend final : public Backend, private GroupHealth, private Transfers {
 public:
  HostBackend(std::shared_ptr<Segment> segment, const GroupPosition& position,
              const Options& options);

  void start() {
    member_.start();
    team_.start();
  }
  // Only for a group that spans hosts. `contacts` are those of all ranks' endpoints.
  void connect_hosts(HostMap map, Endpoint endpoint, std::vector<std::string> contacts);

  Team& team() { return team_; }
  Network& network() { return *network_; }

  void run(const Call& call) override;
  void prepare(Plan& plan) override;
  // In host/split.cc and elastic/shrink.cc.
  std::unique_ptr<Backend> split(int color, int key, Options& options,
                                 const Error* refusal) override;
  ShrinkResult shrink(const std::vector<int>& gone, Options& options) override;

  GroupHealth& health() override { return *this; }
  Transfers& transfers() override { return *this; }
  OneSided& one_sided() override { return window_; }
  Algorithm last_algorithm() const override { return team_.last_algorithm(); }
  std::string describe() const override;

 private:
  void post(std::span<const Transfer> transfers, Millis timeout, Completion& completion) override;
  bool complete_at_once(const Transfer& transfer) override {
    return !network_ && mailbox_.complete_at_once(transfer);
  }
  void progress(FunctionRef<bool()> done, FunctionRef<void()> before_sleep) override;
  std::vector<int> awaited_by(const Completion* completion) override {
    return mailbox_.awaited_by(completion);
  }
  void cancel_receives(const Error& error, bool only_standing) override {
    mailbox_.cancel_receives(error, only_standing);
  }

  void fail(const Error& error) override;
  std::optional<Error> failure() override;
  std::optional<Error> check() override;
  GroupStatus status() override;
  std::vector<int> late_ranks() override;
  void announce_closing() override;
  void announce(Commitment commitment) override;
  Activity* activity() override { return &member_.activity(); }
  Statistics statistics() override { return member_.state().statistics(); }
  const Tracer* tracer() override { return member_.tracer(); }
  void publish(StreamProgress own) override;
  std::optional<StreamProgress> progress_of(int rank) override;

  // Runs a call without counting it, as one step of a split or an allocation.
  void run_step(const Call& call);
  void run_traced(const Call& call, const Tracer& tracer);
  void spread_failure() noexcept;

  // This rank's position in a new group whose ranks are, in order, `parent_ranks` of ours.
  GroupPosition position_among(std::span<const int> parent_ranks) const;
  std::unique_ptr<HostBackend> join_survivors(std::span<const int> survivors, Options& options);
  void await_surviving_witnesses(HostBackend& next, std::span<const int> survivors);

  Member member_;
  Team team_;
  Window window_;
  RingMailbox mailbox_;
  std::unique_ptr<Network> network_;  // null on one host
  // Null until a shrink across hosts. After the network, so that it casts no vote once the
  // witnesses have had the rank's goodbye. Shared only because its type is incomplete here.
  std::shared_ptr<Acceptor> acceptor_;
};

// A whole group of threads, in rank order.
std::vector<std::unique_ptr<Backend>> make_thread_group(const SegmentSpec& spec,
                                                        const Options& options);

}  // namespace unisono::internal
