#include "multihost/network.hpp"

#include <unisono/communicator.hpp>

#include "bootstrap/shrink.hpp"
#include "bootstrap/split.hpp"
#include "core/checker.hpp"
#include "core/steps.hpp"
#include "multihost/algo/dispatch.hpp"
#include "multihost/fault/election.hpp"
#include "net/wire.hpp"
#include "shm/symmetric/allocate.hpp"

namespace unisono::internal {
namespace {

// An array's copies on this host, by the communicator's ranks.
class HostAllocation final : public Allocation {
 public:
  HostAllocation(std::unique_ptr<Allocation> local, const Member& member)
      : local_(std::move(local)), ranks_(member.size()) {
    for (int seat = 0; seat < member.local_size(); ++seat) numbers_.push_back(member.rank_of(seat));
  }

  void* copy_of(int rank) const override {
    check_rank("peer", rank, ranks_);
    const auto found = std::ranges::find(numbers_, rank);
    if (found == numbers_.end()) throw out_of_reach(rank);
    return local_->copy_of(static_cast<int>(found - numbers_.begin()));
  }

 private:
  std::unique_ptr<Allocation> local_;
  int ranks_;
  std::vector<int> numbers_;
};

// Returns the addresses of the tripwires.
std::vector<std::string> introduce_all(Transport& transport,
                                       const std::vector<std::string>& contacts) {
  std::vector<std::string> tripwires;
  for (const std::string& contact : contacts) {
    const std::vector<std::string> parts = unbundle(contact);
    transport.add_peer(static_cast<int>(tripwires.size()), parts.at(0));
    tripwires.push_back(parts.at(1));
  }
  return tripwires;
}

std::vector<AcceptorAddress> boxes_in(const std::vector<std::string>& contacts) {
  std::vector<AcceptorAddress> boxes;
  for (const std::string& contact : contacts) {
    const std::vector<std::string> parts = unbundle(contact);
    boxes.push_back({parts.at(2), decode<Token>(parts.at(3))});
  }
  return boxes;
}

class NetworkBackend final : public Backend, private OneSided {
 public:
  NetworkBackend(std::unique_ptr<LocalBackend> local, HostMap map, Endpoint endpoint,
                 const std::vector<std::string>& contacts)
      : local_(std::move(local)),
        map_(std::move(map)),
        interface_(endpoint.interface),
        tripwire_(std::move(endpoint.tripwire)),
        ballot_box_(std::move(endpoint.ballot_box)),
        boxes_(boxes_in(contacts)),
        engine_(member_, std::move(endpoint.transport)),
        detector_(member_, map_, staging_, engine_,
                  introduce_all(engine_.locked_transport(), contacts)) {
    if (net_.leads())
      engine_.with_transport(
          [&](Transport& transport) { transport.register_memory(staging_.buffers()); });
  }

  int rank() const override { return member_.rank(); }
  int size() const override { return member_.size(); }
  bool spans_hosts() override { return true; }

  void run(const Call& call) override {
    std::optional<Team::InCall> in_call;
    if (call.collective != Collective::set_up) in_call.emplace(local_->team(), call.collective);
    run_step(call);
    if (!is_step(call.collective)) mailbox_.throw_late_mismatch();
  }

  std::unique_ptr<Backend> split(int color, int key, const Options& options,
                                 const Error* refusal) override;
  ShrinkResult shrink(const Options& options) override;
  OneSided& one_sided() override { return *this; }

  void post(std::span<const Transfer> transfers, Millis timeout, Completion& completion) override {
    telling_others([&] { mailbox_.post(transfers, timeout, completion); });
  }

  void progress(FunctionRef<bool()> done) override {
    telling_others([&] { mailbox_.progress(done); });
  }

  void fail(const Error& error) override {
    telling_others([&] { member_.fail(error); });
  }

  std::optional<Error> health() override { return local_->health(); }
  GroupStatus status() override { return local_->status(); }
  std::optional<Error> failure() override { return local_->failure(); }
  void publish(StreamProgress own) override { local_->publish(own); }
  std::optional<StreamProgress> progress_of(int rank) override { return local_->progress_of(rank); }
  Algorithm last_algorithm() const override { return runner_.last_algorithm(); }

  std::string describe() const override {
    return fmt::format("host, {} hosts, {} on {}", map_.hosts(), Transport::engine(),
                       interface_.name);
  }

 private:
  template <class Body>
  void telling_others(const Body& body) {
    const std::unique_ptr<FailureDetector,
                          decltype([](FailureDetector* detector) { detector->spread_failure(); })>
        afterwards(&detector_);
    body();
  }

  void run_step(const Call& call) {
    telling_others([&] { runner_.run(call); });
  }

  Steps steps_for(Collective collective) {
    return {collective, rank(), size(), member_.options().timeout,
            [this](const Call& call) { run_step(call); }};
  }

  // The map of a group that is made of these ranks of ours.
  HostMap map_of(std::span<const int> parents) const {
    std::vector<int> labels(parents.size());
    std::ranges::transform(parents, labels.begin(), [&](int other) { return map_.host_of(other); });
    return HostMap(labels);
  }

  std::vector<std::string> gather_texts(const Steps& steps, FunctionRef<std::string()> body);

  bool is_on_device() const override { return false; }

  std::unique_ptr<Allocation> allocate(size_t count, DType dtype, const Error* refusal) override {
    const Team::InCall in_call(local_->team(), Collective::allocate);
    const Steps steps = steps_for(Collective::allocate);
    steps.require_same_array(count, dtype, refusal);
    std::unique_ptr<Allocation> allocation;
    steps.together([&] {
      allocation = std::make_unique<HostAllocation>(
          allocate_together(local_->team(), count, dtype, nullptr), member_);
    });
    return allocation;
  }

  void put(Buffer remote, ConstBuffer local, const Signal* signal, int target, When when) override {
    local_->one_sided().put(remote, local, signal, target, when);
  }
  void get(Buffer local, ConstBuffer remote, int source, When when) override {
    local_->one_sided().get(local, remote, source, when);
  }
  uint64_t wait_signal(const SignalWait& wait) override {
    return local_->one_sided().wait_signal(wait);
  }
  void quiet(When when) override { local_->one_sided().quiet(when); }

  std::unique_ptr<LocalBackend> local_;
  Member& member_ = local_->member();
  HostMap map_;
  Interface interface_;
  NetStaging staging_{member_.segment(), map_};
  std::unique_ptr<LivenessListener> tripwire_;
  std::unique_ptr<LivenessListener> ballot_box_;  // until the acceptor takes it
  std::vector<AcceptorAddress> boxes_;
  std::shared_ptr<Acceptor> acceptor_;
  ProgressEngine engine_;
  FailureDetector detector_;
  Mailbox mailbox_{member_};
  NetContext net_{local_->team(), map_, staging_, engine_, detector_};
  NetDispatcher runner_{net_, mailbox_};
};

std::vector<std::string> NetworkBackend::gather_texts(const Steps& steps,
                                                      FunctionRef<std::string()> body) {
  std::string own;
  const std::vector<size_t> lengths = steps.gather([&] { return (own = body()).size(); });
  const size_t longest = std::ranges::max(lengths);
  own.resize(longest);
  std::string all(longest * size(), '\0');
  run_step(gathering(Collective::split, std::as_bytes(std::span(own)),
                     std::as_writable_bytes(std::span(all)), steps.timeout()));
  std::vector<std::string> texts;
  texts.reserve(size());
  for (int rank = 0; rank < size(); ++rank)
    texts.push_back(all.substr(rank * longest, lengths[rank]));
  return texts;
}

// Each host splits its own ranks. A part that lies on one host needs nothing more.
std::unique_ptr<Backend> NetworkBackend::split(int color, int key, const Options& options,
                                               const Error* refusal) {
  const Team::InCall in_call(local_->team(), Collective::split);
  const Steps steps = steps_for(Collective::split);
  struct SplitRequest {
    int color;
    int key;
  };
  const std::vector<SplitRequest> wishes = steps.gather([&] {
    if (refusal != nullptr) throw Error(*refusal);
    return SplitRequest{color, key};
  });
  const std::vector<int> parents = ranks_of_color(wishes, color);
  HostMap map = map_of(parents);
  const auto number = static_cast<int>(std::ranges::find(parents, rank()) - parents.begin());

  std::unique_ptr<LocalBackend> local;
  std::optional<Endpoint> endpoint;
  const std::vector<std::string> everyones = gather_texts(steps, [&] {
    local = split_team(local_->team(), color, key, options, nullptr);
    return map.hosts() > 1 ? endpoint.emplace(interface_, number).contact() : "";
  });
  std::unique_ptr<Backend> part;
  steps.together([&] {
    if (!endpoint) return void(part = std::move(local));
    std::vector<std::string> contacts(parents.size());
    std::ranges::transform(parents, contacts.begin(), [&](int other) { return everyones[other]; });
    local->member().become_part_of(map.ranks(), map.ranks_on(map.host_of(number)));
    part = span_hosts(std::move(local), std::move(map), std::move(*endpoint), contacts);
  });
  return part;
}

ShrinkResult NetworkBackend::shrink(const Options& options) {
  const ShrinkScope in_shrink(member_);
  // Those who went on may all have ended since, and could not tell us.
  if (member_.segment().header().successor_at != 0) throw left_out(rank());
  Endpoint endpoint(interface_, rank());
  acceptor_ = std::make_shared<Acceptor>(std::move(ballot_box_), boxes_[rank()].secret, rank(),
                                         endpoint.contact());
  const std::unique_ptr<Acceptor, decltype([](Acceptor* acceptor) { acceptor->withdraw(); })>
      afterwards(acceptor_.get());

  std::vector<int> parents;
  std::vector<std::string> contacts;
  for (auto& [parent, contact] : elect_survivors(member_, *acceptor_, boxes_, options)) {
    parents.push_back(parent);
    contacts.push_back(std::move(contact));
  }
  std::unique_ptr<LocalBackend> local = seat_survivors(member_, parents, options);
  HostMap map = map_of(parents);
  if (map.hosts() == 1) return {std::move(local), std::move(parents), acceptor_};
  endpoint.transport->renumber(local->member().rank());
  return {span_hosts(std::move(local), std::move(map), std::move(endpoint), contacts),
          std::move(parents), acceptor_};
}

}  // namespace

std::string Endpoint::contact() const {
  return bundle({transport->address(), tripwire->address(), ballot_box->address(), encode(secret)});
}

std::unique_ptr<Backend> span_hosts(std::unique_ptr<LocalBackend> local, HostMap map,
                                    Endpoint endpoint, const std::vector<std::string>& contacts) {
  return std::make_unique<NetworkBackend>(std::move(local), std::move(map), std::move(endpoint),
                                          contacts);
}

}  // namespace unisono::internal
