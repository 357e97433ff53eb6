// Sends each call to shared memory or to the network, and reports the group's health.
#include "host/host_backend.hpp"

#include <set>

#include "core/naming.hpp"
#include "core/scope_exit.hpp"
#include "host/mismatch.hpp"
#include "shm/algo/algorithms.hpp"

namespace unisono::internal {

HostBackend::HostBackend(std::shared_ptr<Segment> segment, const GroupPosition& position,
                         const Options& options)
    : Backend(position.rank, position.size),
      member_(std::move(segment), position, options),
      team_(member_, check_calls_match),
      window_(team_, [this](const Call& call) { run_step(call); }),
      mailbox_(member_) {}

void HostBackend::connect_hosts(HostMap map, Endpoint endpoint, std::vector<std::string> contacts) {
  network_ =
      std::make_unique<Network>(team_, std::move(map), std::move(endpoint), std::move(contacts));
}

GroupPosition HostBackend::position_among(std::span<const int> parent_ranks) const {
  GroupPosition position{.size = static_cast<int>(parent_ranks.size())};
  for (int index = 0; index < position.size; ++index) {
    if (parent_ranks[index] == rank()) position.rank = index;
    if (member_.local_rank_of(parent_ranks[index])) position.host_ranks.push_back(index);
  }
  // Groups that come from this one in the same call differ in their first rank. A shrink is no
  // collective, and its callers may have made different numbers of calls.
  const uint64_t call = member_.state().shrinking == Shrinking::not_yet ? team_.call_number() : 0;
  if (!parent_ranks.empty())
    position.group_id = scramble(scramble(member_.state().group_id + call) + parent_ranks[0]);
  return position;
}

void HostBackend::run(const Call& call) {
  const Team::InCall in_call(team_, call.collective);
  if (is_step(call.collective)) return run_step(call);
  member_.activity().collective_bytes.add(call.bytes());
  member_.tracer() != nullptr ? run_traced(call, *member_.tracer()) : run_step(call);
}

void HostBackend::run_traced(const Call& call, const Tracer& tracer) {
  const TraceSpan span = tracer.begin(call, team_.call_number());
  bool has_failed = true;
  const ScopeExit afterwards([&] { span.end(has_failed); });
  run_step(call);
  span.set_algorithm(team_.last_algorithm());
  has_failed = false;
}

void HostBackend::prepare(Plan& plan) {
  if (network_ || member_.tracer() != nullptr || !prepare_plan(team_, plan)) Backend::prepare(plan);
}

void HostBackend::run_step(const Call& call) {
  if (!network_) return run_call(team_, call);
  const ScopeExit afterwards([&] { spread_failure(); });
  network_->run(call, mailbox_);
}

void HostBackend::spread_failure() noexcept {
  if (network_) network_->detector().spread_failure();
}

void HostBackend::post(std::span<const Transfer> transfers, Millis timeout,
                       Completion& completion) {
  const ScopeExit afterwards([&] { spread_failure(); });
  mailbox_.post(transfers, timeout, completion);
}

void HostBackend::progress(FunctionRef<bool()> done, FunctionRef<void()> before_sleep) {
  const ScopeExit afterwards([&] { spread_failure(); });
  mailbox_.progress(done, before_sleep);
}

void HostBackend::fail(const Error& error) {
  member_.fail(error);
  spread_failure();
}

std::optional<Error> HostBackend::failure() {
  return member_.failed() ? std::optional(member_.failure()) : std::nullopt;
}

std::optional<Error> HostBackend::check() {
  if (member_.failed()) return member_.failure();
  member_.check_lifelines();
  const std::vector<int> dead = member_.ranks_that_are(Presence::dead);
  if (dead.empty()) return std::nullopt;
  return with_group_note(member_.loss("health", dead), member_.options(), rank());
}

GroupStatus HostBackend::status() {
  GroupStatus known{.spans_hosts = network_ != nullptr};
  member_.check_lifelines();
  for (int other = 0; other < size(); ++other) {
    if (member_.is_gone(other)) known.gone.push_back(other);
  }
  // Last, because a rank that left on account of a failure published that first.
  known.failure = failure();
  return known;
}

std::vector<int> HostBackend::late_ranks() {
  if (RemoteRanks* remote = member_.remote()) return remote->find_stragglers();
  const auto calls_of = [&](int rank) {
    return number_of_call(member_.segment().state_of(rank).last_call);
  };
  std::vector<int> late;
  for (int other = 0; other < size(); ++other) {
    if (calls_of(other) < calls_of(rank())) late.push_back(other);
  }
  return late;
}

// Peers give up their receives from a closing rank, so nothing may still be on its way to them. The
// caller tries again.
void HostBackend::announce_closing() {
  if (!network_ || network_->have_sends_arrived()) member_.state().is_closing = true;
}

void HostBackend::announce(Commitment commitment) {
  network_ ? network_->detector().announce(commitment)
           : member_.state().commitment.store(commitment);
}

void HostBackend::publish(StreamProgress own) {
  member_.state().enqueued = own.enqueued;
  member_.state().finished = own.finished;
  member_.state().is_replaying = own.is_replaying;
}

std::optional<StreamProgress> HostBackend::progress_of(int rank) {
  const std::optional<int> local = member_.local_rank_of(rank);
  if (!local) return std::nullopt;
  const RankState& theirs = member_.segment().state_of(*local);
  return StreamProgress{theirs.enqueued, theirs.finished, theirs.is_replaying};
}

std::string HostBackend::describe() const {
  if (network_) return "host, " + network_->describe();
  if (member_.in_one_process()) return "host, threads";
  std::set<Token> processes;
  for (int other = 0; other < size(); ++other)
    processes.insert(member_.segment().state_of(other).process);
  return std::ssize(processes) == size() ? "host, processes" : "host, threads and processes";
}

std::vector<std::unique_ptr<Backend>> make_thread_group(const SegmentSpec& spec,
                                                        const Options& options) {
  const auto segment = Segment::create(spec, Sharing::threads);
  std::vector<std::unique_ptr<HostBackend>> ranks;
  ranks.reserve(spec.size);
  const uint64_t id = public_id(spec.id);
  for (int rank = 0; rank < spec.size; ++rank)
    ranks.push_back(
        std::make_unique<HostBackend>(segment, GroupPosition{rank, spec.size, {}, id}, options));
  for (const auto& rank : ranks) rank->start();
  return {std::make_move_iterator(ranks.begin()), std::make_move_iterator(ranks.end())};
}

}  // namespace unisono::internal
