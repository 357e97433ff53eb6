// Runs a call on one host: tries the chosen algorithm, and turns errors into the group's failure.
#include "shm/algo/algorithms.hpp"
#include "shm/peer_calls.hpp"

namespace unisono::internal {
namespace {

bool try_algorithm(Team& team, const Call& call, Algorithm algorithm) {
  switch (algorithm) {
    case Algorithm::inlined:
      return run_inline(team, call);
    case Algorithm::two_shot:
      return run_two_shot(team, call);
    case Algorithm::direct:
      return run_direct(team, call);
    default:
      return run_one_shot(team, call);
  }
}

}  // namespace

void run_call(Team& team, const Call& call, int failures) {
  team.member().throw_if_failed();
  try {
    if (call.refusal != nullptr) refuse(team, call);
    Algorithm algorithm =
        failures == 0 ? choose_algorithm(team, call) : fall_back(team, call, failures);
    while (!try_algorithm(team, call, algorithm)) algorithm = fall_back(team, call, ++failures);
    remember_choice(team, call, algorithm);
  } catch (...) {
    end_failed_call(team);
  }
}

void end_failed_call(Team& team) {
  try {
    throw;
  } catch (const Rejection&) {
    throw;
  } catch (...) {
    // This rank has dropped out in the middle of a call, so the ranks' rounds are no longer in
    // step.
    team.member().fail(
        blame_unless_attributed(team.call_name(), team.member().rank(), current_error()));
    await_peer_access(team);
    throw team.member().failure();
  }
}

}  // namespace unisono::internal
