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
  if (!is_step(call.collective)) mailbox_.throw_complaint();
}

std::unique_ptr<Backend> LocalBackend::split(int color, int key, const Options& options,
                                             const Error* refusal) {
  const Team::InCall in_call(team_, Collective::split);
  return split_team(team_, color, key, options, refusal);
}

Succession LocalBackend::shrink(const Options& options) {
  const Candidacy candidacy(member_);
  std::vector<int> survivors = agree_on_survivors(member_, options);
  return {seat_survivors(member_, survivors, options), std::move(survivors)};
}

std::optional<Error> LocalBackend::health() {
  if (member_.failed()) return member_.failure();
  member_.sweep();
  const std::vector<int> dead = member_.ranks_that_are(Presence::dead);
  if (dead.empty()) return std::nullopt;
  return member_.loss("health", dead);
}

Standing LocalBackend::standing() {
  Standing standing;
  member_.sweep();
  for (int rank = 0; rank < member_.size(); ++rank) {
    if (member_.is_gone(rank)) standing.gone.push_back(rank);
  }
  // After the above: a rank that left because of a failure published it first.
  if (member_.failed()) standing.failure = member_.failure();
  return standing;
}

void LocalBackend::publish(Tally own) {
  member_.seat().enqueued = own.enqueued;
  member_.seat().finished = own.finished;
}

std::optional<Tally> LocalBackend::tally_of(int rank) {
  const std::optional<int> seat = member_.seat_of(rank);
  if (!seat) return std::nullopt;
  const Seat& theirs = member_.segment().seat(*seat);
  return Tally{theirs.enqueued, theirs.finished};
}

std::string LocalBackend::describe() const {
  if (member_.in_one_process()) return "host, threads";
  std::set<Token> processes;
  for (int rank = 0; rank < size(); ++rank) processes.insert(member_.segment().seat(rank).process);
  return std::ssize(processes) == size() ? "host, processes" : "host, threads and processes";
}

std::vector<std::unique_ptr<Backend>> make_thread_group(const Blueprint& blueprint,
                                                        const Options& options) {
  const auto segment = Segment::create(blueprint, Sharing::threads);
  std::vector<std::unique_ptr<LocalBackend>> ranks;
  ranks.reserve(blueprint.size);
  for (int rank = 0; rank < blueprint.size; ++rank) {
    ranks.push_back(std::make_unique<LocalBackend>(segment, rank, options));
  }
  for (const auto& rank : ranks) rank->start();
  return {std::make_move_iterator(ranks.begin()), std::make_move_iterator(ranks.end())};
}

}  // namespace unisono::internal
