// A stand-in for libnvshmem_host.so.3, on the simulated driver. It aborts where NVSHMEM 3.4 would
// exit or have undefined behaviour, and like NVSHMEM it waits for an absent peer for ever.
// SIMULATOR_DEFECT, read at each use, may also be:
//
//   nvshmem_id         nvshmemx_get_uniqueid fails
//   nvshmem_bootstrap  initialisation fails before the PEs meet
//   nvshmem_device     initialisation returns 0, but gets no further than the bootstrap
//   nvshmem_remote     other PEs are across a network: no pointers to them, and the local buffer of
//                      a transfer must be symmetric
#pragma once

#include "../simulator/driver.hpp"

#pragma GCC visibility push(default)
#include <nvshmem_host.h>

extern "C" size_t nvshmem_double_heap_in_use();
extern "C" int nvshmem_double_live_teams();  // not counting the predefined ones
extern "C" int nvshmem_double_starts();      // how often this process has become initialised
#pragma GCC visibility pop

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <source_location>

namespace nvshmem_double {

inline constexpr int kMostPes = 13;
inline constexpr int kMostTeams = 32;
inline constexpr size_t kHeapBytes = 256 << 20;
inline constexpr int kJunk = 0xcd;

enum class Kind : size_t {
  // clang-format off
  bootstrap, init, finalize, align, free, team_init,
  sync, barrier, broadcast, fcollect, alltoall, reduce, reducescatter
  // clang-format on
};

// The kind and the arguments of a collective, on which all members must agree.
struct Signature {
  bool operator==(const Signature&) const = default;

  Kind kind;
  std::array<size_t, 5> arguments = {};
};

// One team member's state in shared memory. Only that member writes it.
struct MemberState {
  std::atomic<bool> taken;
  std::atomic<size_t> meetings;
  std::array<Signature, 4> recent;
  int pe;
  int device;
  uint32_t handles_in_use;
};

using MemberStates = std::array<MemberState, kMostPes>;

// The start of the job's memfd; the heaps come after it. A team's unique id indexes `teams` and is
// never reused, so a member may leave while others still read its state. The world has id 0.
struct alignas(2 << 20) Shared {
  std::atomic<size_t> last_team_id;
  std::array<MemberStates, 16384> teams;
};

struct Team {
  static constexpr int kEveryone = -1;

  // Joins as member `my_rank`, and waits for the other members.
  Team(MemberStates& all_states, int my_rank, int members, Kind purpose);

  // Announces this member's arrival at a collective, and waits for the member `awaited`, or for
  // all.
  void meet(const Signature& signature, int awaited = kEveryone);

  MemberStates& states;
  const int rank;
  const int size;
  std::atomic<bool> destroyed = false;
  std::atomic<bool> busy = false;
};

// This process's view of the job. The streams' threads use only `allocations`, under `mutex`, and
// the members that stay fixed until the last finalize.
struct Job {
  std::byte* heap(int of) const {
    return reinterpret_cast<std::byte*>(shared + 1) + (of * kHeapBytes);
  }

  int status = NVSHMEM_STATUS_NOT_INITIALIZED;
  int references = 0;
  int pe = 0;
  int pes = 0;
  int device = 0;
  bool uses_nccl = false;  // true unless NVSHMEM_DISABLE_NCCL was set at the start
  void* mapping = nullptr;
  Shared* shared = nullptr;
  std::map<nvshmem_team_t, std::shared_ptr<Team>> teams;
  std::mutex mutex;
  std::map<size_t, size_t> allocations;  // bytes, by offset
};

// Never destroyed, since streams may still run while the process exits.
inline Job& job = *new Job;

void require(bool condition, const char* message,
             std::source_location where = std::source_location::current());

// Held for the length of each API call, and checks the call's preconditions. Each level of Needs
// includes the levels before it.
struct Entry {
  enum Needs { nothing, initialised, same_device, own_device };

  explicit Entry(Needs needs, std::source_location where = std::source_location::current());
  Entry(const Entry&) = delete;
  ~Entry();
};

// A range of the symmetric heap. It must lie in one live allocation, which is checked when the
// range is made and at each use.
struct Symmetric {
  Symmetric(const void* address, size_t size, size_t alignment = 1);
  std::byte* on(int pe) const;

  size_t offset;
  size_t bytes;
};

std::shared_ptr<Team> find_team(nvshmem_team_t team);
inline Team& world() { return *job.teams.at(NVSHMEM_TEAM_WORLD); }

void submit(CUstream stream, std::function<void()> work);
void synchronize_device();

// ThreadSanitizer cannot follow synchronisation that passes through another process. So a thread
// calls this before it signals a peer, and wait_until() calls it after seeing a peer's signal.
void order_for_tsan();
void wait_until(const std::function<bool()>& ready);

}  // namespace nvshmem_double
