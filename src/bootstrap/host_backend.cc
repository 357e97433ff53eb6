#include "bootstrap/host_backend.hpp"

#include <set>

#include "bootstrap/shrink.hpp"
#include "bootstrap/split.hpp"
#include "shm/algo/algorithms.hpp"

namespace unisono::internal {

LocalBackend::LocalBackend(std::shared_ptr<Segment> segment, int rank, const Options& options)
    : member_(std::move(segment), rank, options), team_(member_), mailbox_(member_) {}

void LocalBackend::run(const Call& call) {
  const Team::InCall in_call(team_, call.collective);
  run_call(team_, call);
  if (!is_step(call.collective)) mailbox_.throw_late_mismatch();
}

std::unique_ptr<Backend> LocalBackend::split(int color, int key, const Options& options,
                                             const Error* refusal) {
  const Team::InCall in_call(team_, Collective::split);
  return split_team(team_, color, key, options, refusal);
}

ShrinkResult LocalBackend::shrink(const Options& options) {
  const ShrinkScope in_shrink(member_);
  std::vector<int> survivors = agree_on_survivors(member_, options);
  return {seat_survivors(member_, survivors, options), std::move(survivors)};
}

std::optional<Error> LocalBackend::health() {
  if (member_.failed()) return member_.failure();
  member_.check_lifelines();
  const std::vector<int> dead = member_.ranks_that_are(Presence::dead);
  if (dead.empty()) return std::nullopt;
  return member_.loss("health", dead);
}

GroupStatus LocalBackend::status() {
  GroupStatus status;
  member_.check_lifelines();
  for (int rank = 0; rank < member_.size(); ++rank) {
    if (member_.is_gone(rank)) status.gone.push_back(rank);
  }
  // After the above: a rank that left because of a failure published it first.
  if (member_.failed()) status.failure = member_.failure();
  return status;
}

void LocalBackend::publish(StreamProgress own) {
  member_.state().enqueued = own.enqueued;
  member_.state().finished = own.finished;
}

std::optional<StreamProgress> LocalBackend::progress_of(int rank) {
  const std::optional<int> seat = member_.local_rank_of(rank);
  if (!seat) return std::nullopt;
  const RankState& theirs = member_.segment().state_of(*seat);
  return StreamProgress{theirs.enqueued, theirs.finished};
}

std::string LocalBackend::describe() const {
  if (member_.in_one_process()) return "host, threads";
  std::set<Token> processes;
  for (int rank = 0; rank < size(); ++rank)
    processes.insert(member_.segment().state_of(rank).process);
  return std::ssize(processes) == size() ? "host, processes" : "host, threads and processes";
}

std::vector<std::unique_ptr<Backend>> make_thread_group(const SegmentSpec& spec,
                                                        const Options& options) {
  const auto segment = Segment::create(spec, Sharing::threads);
  std::vector<std::unique_ptr<LocalBackend>> ranks;
  ranks.reserve(spec.size);
  for (int rank = 0; rank < spec.size; ++rank) {
    ranks.push_back(std::make_unique<LocalBackend>(segment, rank, options));
  }
  for (const auto& rank : ranks) rank->start();
  return {std::make_move_iterator(ranks.begin()), std::make_move_iterator(ranks.end())};
}

}  // namespace unisono::internal
