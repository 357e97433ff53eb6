// Chooses among the launchers that have a claim on this process, and says where its ranks meet.
//
// Launchers nest, as when Slurm starts torchrun, and the innermost one counts. Every rank chooses
// alone, so the choice must not rest on two claims having the same rank: an outer launcher's rank
// is the same in all processes of an inner one, and equals the inner rank in just one of them.
#include "bootstrap/launcher.hpp"

#include <algorithm>
#include <array>
#include <span>

#include <fmt/format.h>

#include "bootstrap/job_key.hpp"
#include "bootstrap/launcher_claims.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "core/token.hpp"
#include "os/ancestry.hpp"

namespace unisono::internal {
namespace {

struct NestedClaim : LaunchClaim {
  // How far up the ancestry the claim's values reach: 0 if they were set after this process
  // started, 1 if it started with them, 2 if its parent did too, and so on.
  size_t depth = 0;
  // Orders claims of equal depth, lowest innermost. Those arise when a daemon, which inherits
  // nothing, starts a process with both sets of variables, or when a container hides the ancestors.
  int tie_break = 0;
  bool may_use_run_store = is(Kind::unisono_run);

  auto nesting() const { return std::pair(depth, tie_break); }
  bool is(Kind other) const { return kind == other; }
  bool agrees_with(const LaunchClaim& whole) const {
    return (rank || size) && (!rank || rank == whole.rank) && (!size || size == whole.size);
  }
};

using NestedClaims = std::vector<NestedClaim>;
using NestedKind = LaunchClaim::Kind;

// See NestedClaim::depth.
size_t depth_of(std::span<const char* const> variables, const std::vector<Ancestor>& ancestry) {
  size_t depth = 0;
  for (size_t up = 0; up < ancestry.size(); ++up) {
    const auto is_same = [&](const char* name) {
      return trim(ancestry[up].variable(name)) == environment_variable(name).value_or("");
    };
    if (std::ranges::all_of(variables, is_same)) depth = up + 1;
  }
  return depth;
}

// Innermost first.
NestedClaims order_by_nesting(const std::vector<LaunchClaim>& unordered) {
  const std::vector<Ancestor> ancestry =
      unordered.size() > 1 ? read_ancestry() : std::vector<Ancestor>();
  NestedClaims claims;
  for (const LaunchClaim& each : unordered) {
    NestedClaim& claim = claims.emplace_back(NestedClaim{each});
    claim.depth = depth_of(claim.variables, ancestry);
    if (!claim.is(NestedKind::slurm)) continue;
    // Whatever Slurm's task has from its start came through srun, from outside.
    const bool reaches_task = claim.depth > 0 && environment_variable("SLURM_TASK_PID") ==
                                                     std::to_string(ancestry[claim.depth - 1].pid);
    claim.tie_break = reaches_task ? -1 : 1;
  }
  std::ranges::stable_sort(claims, {}, &NestedClaim::nesting);
  return claims;
}

[[noreturn]] void reject_conflict(const NestedClaim& a, const NestedClaim& b) {
  const auto describe = [](const NestedClaim& claim) {
    return fmt::format("rank {} of {} by {}{}", claim.rank.value_or(0), claim.size.value_or(0),
                       claim.is(NestedKind::hand_set) ? "RANK and WORLD_SIZE, as under " : "",
                       claim.launcher);
  };
  reject(
      "this process is {}, but {}, and it cannot be told which counts. Unset the variables of one, "
      "or set UNISONO_RANK and UNISONO_SIZE",
      describe(a), describe(b));
}

const NestedClaim* innermost_launcher(const NestedClaims& claims) {
  const NestedClaim* inner = nullptr;
  for (const NestedClaim& claim : claims) {
    if (!claim.is_complete() || claim.is(NestedKind::hand_set)) continue;
    if (inner == nullptr) inner = &claim;
    if (claim.nesting() == inner->nesting() && !claim.agrees_with(*inner))
      reject_conflict(*inner, claim);
  }
  return inner;
}

// RANK and WORLD_SIZE may come from a wrapper inside the launcher, or from a pod or a batch script
// around it. Returns whether they count, rather than the launcher.
bool hand_set_wins(const NestedClaim& hand_set, const NestedClaim& launcher) {
  if (hand_set.agrees_with(launcher)) return hand_set.depth < launcher.depth;
  if (launcher.size == 1) return true;
  if (hand_set.size == 1) {
    // Set inside the launcher, this may mean that each process is a job of its own.
    if (hand_set.depth < launcher.depth && !launcher.is(NestedKind::unisono_run))
      reject_conflict(hand_set, launcher);
    return false;
  }
  // A wrapper that ends in exec() takes the place of Slurm's task, so that task proves nothing.
  if (hand_set.depth == launcher.depth && launcher.tie_break <= 0)
    reject_conflict(hand_set, launcher);
  return hand_set.nesting() < launcher.nesting();
}

// Either may be null.
const NestedClaim* choose_between(const NestedClaim* hand_set, const NestedClaim* launcher) {
  if (hand_set == nullptr) return launcher;
  return launcher == nullptr || hand_set_wins(*hand_set, *launcher) ? hand_set : launcher;
}

// Whether the lack of a rank or a size in `partial` is no reason to distrust `chosen`.
bool can_ignore(const NestedClaim& partial, const NestedClaim& chosen, const NestedClaims& claims) {
  const bool is_outside = partial.nesting() > chosen.nesting();
  if (!partial.is(NestedKind::sizeless)) {
    return is_outside || partial.agrees_with(chosen) ||
           (partial.is(NestedKind::hand_set) && partial.size == 1);
  }
  // Most launchers serve PMIx or PMI beside their own variables.
  const auto is_same_launcher = [&](const NestedClaim& claim) {
    return claim.is_complete() && !claim.is(NestedKind::hand_set) && claim.depth == partial.depth &&
           partial.agrees_with(claim);
  };
  if (std::ranges::any_of(claims, is_same_launcher)) return true;
  if (!chosen.is(NestedKind::hand_set)) return is_outside;
  return chosen.size == 1 ? is_outside && partial.rank == 0
                          : is_outside || partial.agrees_with(chosen);
}

// Asking makes this process the launcher's client, so only a process that would otherwise be
// refused does it. With RANK and WORLD_SIZE of several ranks, that might not be all of them.
bool needs_size_from_pmix(const NestedClaim& claim, const NestedClaim* hand_set,
                          const NestedClaims& claims) {
  if (!claim.is(NestedKind::sizeless) || !claim.has_pmix || !claim.rank) return false;
  if (hand_set != nullptr && hand_set->size > 1) return false;
  const NestedClaim* chosen = choose_between(hand_set, innermost_launcher(claims));
  return chosen == nullptr || !can_ignore(claim, *chosen, claims);
}

// The store of `unisono run` is only for its own ranks: each of those may start a job on it.
std::optional<std::string> named_store(const NestedClaim& claim) {
  const std::optional<std::string> url = environment_variable("UNISONO_STORE");
  return claim.may_use_run_store || url != environment_variable(kRunStoreVariable) ? url
                                                                                   : std::nullopt;
}

// Jobs that share a store get keys of their own. Whoever can list the keys learns only 32 bits of
// a hash of the token.
std::string key_prefix(const std::string& job, const std::string& token) {
  if (job.empty() && token.empty()) return "";
  const Token hash = keyed_digest(token, "prefix\n" + job);
  return fmt::format("job-{}/", to_hex(std::span(hash).first(4)));
}

// The launch with the rank and size of `place`, whose ranks meet as `meeting` says.
Launch make_launch(const NestedClaim& place, const NestedClaim& meeting) {
  Launch launch{place.launcher, place.rank.value_or(0), place.size.value_or(1)};
  const std::string token = user_token();
  launch.spans_hosts = meeting.spans_hosts;
  if (const std::optional<std::string> url = named_store(meeting)) {
    launch.store = clean_url(*url);
    const bool is_tcp = launch.store.starts_with("tcp://");
    launch.token = is_tcp ? store_token(url == environment_variable(kRunStoreVariable)) : "";
    launch.prefix = key_prefix(meeting.job, is_tcp ? "" : token);  // a server admits one token
  } else if (meeting.problem) {
    throw Error(*meeting.problem);
  } else if (meeting.store_address) {
    launch.store = "tcp://" + meeting.store_address->to_string();
    launch.token = to_hex(keyed_digest(store_token(), "store\n" + meeting.job));
    launch.serves_store = meeting.serves_store;
  } else if (meeting.spans_hosts && meeting.has_pmix) {
    launch.uses_pmix = true;
    launch.prefix = key_prefix(meeting.job, token);
  } else {
    launch.job = meeting.launcher + '\n' + meeting.job + '\n' + meeting.local_job;
  }
  return launch;
}

// If `claim` has too little to connect with, the innermost claim that agrees and has enough. A
// launcher borrows from RANK and WORLD_SIZE only in joint_meeting().
NestedClaim find_meeting(const NestedClaim& claim, const NestedClaims& claims) {
  if (!claim.problem || named_store(claim)) return claim;
  const auto found = std::ranges::find_if(claims, [&](const NestedClaim& other) {
    if (other.is(NestedKind::hand_set) && !claim.is(NestedKind::user)) return false;
    if (claim.spans_hosts && !other.spans_hosts) return false;
    return !other.problem && other.agrees_with(claim);
  });
  return found == claims.end() ? claim : *found;
}

// Where the ranks meet if RANK and WORLD_SIZE have the launcher's size. They may have been set
// inside it or outside, and a rank whose own RANK equals the outer one cannot tell. So the answer
// depends on neither the ranks nor the nesting, and has the identity of both jobs.
NestedClaim joint_meeting(const NestedClaim& hand_set, const NestedClaim& launcher) {
  if (hand_set.problem || named_store(launcher)) return launcher;
  NestedClaim meeting = hand_set;
  meeting.job += launcher.job;
  if (!launcher.spans_hosts && !launcher.problem) {
    meeting.local_job += launcher.local_job;
    meeting.store_address.reset();
  }
  return meeting;
}

// Whether the variables of some launcher were set further in than the store of `unisono run`.
bool has_launcher_inside_run(const NestedClaims& claims) {
  const size_t run_depth = depth_of(std::array{kRunStoreVariable}, read_ancestry());
  return std::ranges::any_of(claims, [&](const NestedClaim& claim) {
    return !claim.is(NestedKind::user) && !claim.is(NestedKind::hand_set) &&
           claim.depth < run_depth;
  });
}

}  // namespace

std::optional<Launch> detect_launch(const Options& options) {
  NestedClaims claims = order_by_nesting(read_launch_claims());
  if (claims.empty()) {
    if (!environment_variable("UNISONO_STORE")) return std::nullopt;
    reject(
        "UNISONO_STORE is set but UNISONO_SIZE is not. Set all the variables of unisono run, or "
        "none");
  }
  const auto complete = [&](NestedKind kind) {
    const auto found = std::ranges::find(claims, kind, &NestedClaim::kind);
    return found != claims.end() && found->is_complete() ? &*found : nullptr;
  };
  if (NestedClaim* own = complete(NestedKind::user)) {
    // A user may renumber the ranks of `unisono run`, but not share its store with an inner job.
    own->may_use_run_store = !has_launcher_inside_run(claims);
    if (!own->problem && own->size > 1 && !named_store(*own))
      own->problem.emplace(Code::invalid_argument,
                           "UNISONO_SIZE is set, but UNISONO_STORE is that of an outer unisono "
                           "run. Give this job a store of its own");
    return make_launch(*own, find_meeting(*own, claims));
  }

  const NestedClaim* hand_set = complete(NestedKind::hand_set);
  for (NestedClaim& claim : claims) {
    if (needs_size_from_pmix(claim, hand_set, claims)) ask_for_size(claim, options);
  }
  const NestedClaim* launcher = innermost_launcher(claims);
  const NestedClaim* chosen = choose_between(hand_set, launcher);
  for (const NestedClaim& claim : claims) {
    if (claim.is_complete() || !claim.problem) continue;
    if (chosen == nullptr || claim.is(NestedKind::user) || !can_ignore(claim, *chosen, claims))
      throw Error(*claim.problem);
  }
  if (chosen == nullptr) return std::nullopt;
  if (launcher != nullptr && hand_set != nullptr && hand_set->size == launcher->size)
    return make_launch(*chosen, joint_meeting(*hand_set, find_meeting(*launcher, claims)));
  return make_launch(*chosen, find_meeting(*chosen, claims));
}

}  // namespace unisono::internal
