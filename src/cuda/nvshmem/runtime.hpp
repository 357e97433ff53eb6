// The process-wide state of NVSHMEM, which allows a process one job, one device and one heap. The
// first communicator or symmetric allocation starts the job, and its ranks become the job's
// processing elements (PEs). Every communicator is then a team of some of those PEs.
#pragma once

#include <atomic>
#include <bitset>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/token.hpp"
#include "cuda/backend/device_transport.hpp"
#include "cuda/nvshmem/library.hpp"

namespace unisono::internal::nvshmem {

// Allocating takes all PEs, and a team may have only some. So the stages (staging buffers) of this
// many teams are allocated when the job starts.
inline constexpr size_t kSlots = 16;
// Below 256 KiB: from that size, an NVSHMEM reduction may block the host while it creates 15 more
// teams, which it never frees.
inline constexpr size_t kStageBytes = 252 << 10;

struct Array {
  std::byte* data;
  size_t bytes;
  std::atomic<bool> held{true};
};

// Thread-safe.
class Runtime {
 public:
  static Runtime& get();

  // A collective that starts the job unless it is already running. Returns each rank's PE.
  std::vector<int> join(const GpuRankInfo& info);
  void finalize(Millis timeout);
  bool has_started() const { return started_; }

  // The lock that serialises all calls to NVSHMEM. Throws `timeout` if an earlier call has not
  // returned in time.
  std::unique_lock<std::mutex> lock(Millis timeout);
  // A collective that runs `work` on another thread, under lock(), and waits for it up to the
  // time-out. It is for NVSHMEM calls that block until all ranks make them. After an error, `work`
  // may still be running.
  void together(const Steps& steps, std::string_view name, std::function<void()> work);

  // pes() and shares_gpus() are valid after join().
  int pes() const { return pes_; }
  // Whether PEs share a GPU without MPS. NVSHMEM then ends the process on any call that waits for a
  // peer.
  bool shares_gpus() const { return shares_gpus_; }

  // A collective that claims a slot that is free on all its ranks. The slot has two stages of
  // kStageBytes: the input's, then the output's.
  std::shared_ptr<std::byte> claim_stages(const Steps& steps);
  void leak(std::shared_ptr<std::byte> stages);

  // Destroying a team synchronises the device, which would invalidate another thread's capture. So
  // retire() only lists the team. Forming the next team must synchronise anyway, and calls
  // destroy_retired_teams() under lock().
  void retire(Team team);
  void destroy_retired_teams();

  // A collective of all PEs. It first frees the arrays that no PE holds any more.
  std::shared_ptr<Array> allocate(const Steps& steps, size_t bytes);
  bool is_symmetric(ConstBuffer buffer);

 private:
  void start(const Steps& steps);
  std::byte* allocate_together(const Steps& steps, size_t bytes);
  void reclaim(const Steps& steps);

  std::mutex calls_;
  std::mutex set_up_;
  std::atomic<bool> started_{false};
  std::atomic<int> tries_{0};  // initialisations; each needs a finalize, even if it failed

  // Only a start or a finalize changes this group of members, under `set_up_`.
  Token job_{};  // all zeros unless the job is running
  Device device_{};
  int pe_ = -1;
  int pes_ = 0;
  bool shares_gpus_ = false;
  std::byte* slots_ = nullptr;

  std::mutex state_mutex_;
  std::bitset<kSlots> claimed_;
  std::vector<std::shared_ptr<std::byte>> leaked_;
  std::vector<Team> retired_;
  std::vector<std::shared_ptr<Array>> arrays_;  // in the same order on all PEs
};

// Allocates a zeroed symmetric array. A collective of `pes`, which must be all the job's PEs.
std::unique_ptr<Allocation> allocate_array(const Steps& steps, const Device& device,
                                           const std::vector<int>& pes, size_t bytes);

// Implements Communicator::allocate and the one-sided calls, for the team of `pes`.
std::unique_ptr<OneSided> open_window(const GpuRankInfo& info, std::vector<int> pes,
                                      Watchdog& watchdog);

// Throws `unsupported` if Runtime::shares_gpus().
void require_own_gpus();

}  // namespace unisono::internal::nvshmem
