// The NVSHMEM double's teams, and how their members synchronise. Of the predefined teams, only the
// world exists.
#include <bit>

#include "double.hpp"

using namespace nvshmem_double;

Team::Team(MemberStates& all_states, int my_rank, int members, Kind purpose)
    : states(all_states), rank(my_rank), size(members) {
  require(rank >= 0 && rank < size && size <= kMostPes, "the rank or the size is out of range");
  MemberState& state = states[rank];
  require(!state.taken.exchange(true), "a rank joins twice with one unique id");
  state.pe = job.pe;
  state.handles_in_use = (1U << NVSHMEM_TEAMS_MIN) - 1;
  for (const auto& [handle, team] : job.teams) state.handles_in_use |= 1U << handle;
  meet({purpose, {static_cast<size_t>(size)}});
}

// A signature is overwritten only when all members are past its collective. Of any two members, the
// later to arrive sees the other's signature, whether or not it waits for that member.
void Team::meet(const Signature& signature, int awaited) {
  require(!busy.exchange(true), "two collectives of one team run at once");
  MemberState& mine = states[rank];
  const size_t number = mine.meetings + 1;
  const size_t depth = mine.recent.size();
  for (int i = 0; i < size; ++i) wait_until([&] { return states[i].meetings + depth > number; });
  mine.recent[number % depth] = signature;
  order_for_tsan();
  mine.meetings = number;
  for (int i = 0; i < size; ++i) {
    if (awaited == kEveryone || awaited == i)
      wait_until([&] { return states[i].meetings >= number; });
    require(states[i].meetings < number || states[i].recent[number % depth] == signature,
            "the members differ in their collective, its arguments or its offsets");
  }
  busy = false;
}

std::shared_ptr<Team> nvshmem_double::find_team(nvshmem_team_t team) {
  require(job.teams.contains(team), "there is no such team");
  return job.teams.at(team);
}

int nvshmemx_team_get_uniqueid(nvshmemx_team_uniqueid_t* uniqueid) {
  const Entry entry(Entry::initialised);
  require(job.status != NVSHMEM_STATUS_LIMITED_MPG, "PEs that share a device cannot make teams");
  *uniqueid = ++job.shared->last_team_id;
  return *uniqueid < job.shared->teams.size() ? 0 : NVSHMEMX_ERROR_OUT_OF_MEMORY;
}

// Only the members take part. The handle is the lowest that is free on all of them.
int nvshmemx_team_init(nvshmem_team_t* team, nvshmem_team_config_t* config, long config_mask,
                       int npes, int pe_idx_in_team) {
  const Entry entry(Entry::own_device);
  *team = NVSHMEM_TEAM_INVALID;
  if (config == nullptr || config->uniqueid == TEAM_ULSCALAR_INVALID)
    return NVSHMEMX_ERROR_INVALID_VALUE;
  require(config->version == NVSHMEMI_TEAM_CONFIG_VERSION_2_IDENTIFIER,
          "the configuration has the wrong version");
  require((config_mask & NVSHMEM_TEAM_CONFIG_MASK_UNIQUEID) != 0 && config->uniqueid != 0 &&
              config->uniqueid <= job.shared->last_team_id,
          "the unique id is masked out or made up");
  require(npes <= job.pes, "the team is larger than the world");
  synchronize_device();
  const auto created = std::make_shared<Team>(job.shared->teams.at(config->uniqueid),
                                              pe_idx_in_team, npes, Kind::team_init);
  // If a team's PEs rise, the real NVSHMEM leaves the start of the team's stride unset, and then
  // signals the wrong PEs.
  require(npes < 2 || created->states[0].pe > created->states[1].pe, "the team's PEs rise");
  uint32_t in_use = 0;
  for (int i = 0; i < npes; ++i) in_use |= created->states[i].handles_in_use;
  if (std::countr_one(in_use) >= kMostTeams) return NVSHMEMX_ERROR_OUT_OF_MEMORY;
  // Since 3.5, on a switch, a team has a copy for each block that may run its collectives.
  const char* blocks = std::getenv("NVSHMEM_MAX_CTAS");
  require((blocks != nullptr && std::string_view(blocks) == "1") || std::popcount(in_use) < 4,
          "the copies of the teams have used up all slots");
  *team = std::countr_one(in_use);
  return job.teams[*team] = created, 0;
}

// Like NVSHMEM, this wipes the team's state before it synchronises the device, and waits for no
// peer.
void nvshmem_team_destroy(nvshmem_team_t team) {
  const Entry entry(Entry::same_device);
  if (team == NVSHMEM_TEAM_INVALID) return;
  require(team >= NVSHMEM_TEAMS_MIN, "a predefined team cannot be destroyed");
  find_team(team)->destroyed = true;
  synchronize_device();
  job.teams.erase(team);
}

int nvshmem_double_live_teams() {
  const Entry entry(Entry::nothing);
  return static_cast<int>(job.teams.size() - job.teams.count(NVSHMEM_TEAM_WORLD));
}
