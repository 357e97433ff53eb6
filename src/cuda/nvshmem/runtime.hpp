// NVSHMEM is one job for the whole process, with one device and one heap. The first communicator
// or symmetric allocation starts it, and makes its ranks the job's PEs. Every communicator is then
// a team of some of those.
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

// Only all PEs together can allocate, so the teams' stages are set aside at the start.
inline constexpr size_t kSlots = 16;
// From 256 KiB, a reduction may block the host while it takes 15 more teams, and never frees them.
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

  // A collective that starts the job unless it runs. Returns each rank's PE.
  std::vector<int> join(const GpuContext& context);
  void finalize(Millis timeout);
  bool has_started() const { return started_; }

  // NVSHMEM's calls must be serialised. Throws `timeout` if one never returned.
  std::unique_lock<std::mutex> lock(Millis timeout);
  // A collective that runs `work`, which blocks until all ranks do it, under that lock and a
  // deadline. It may outlive the call.
  void together(const Steps& steps, std::string_view name, std::function<void()> work);

  // These hold once a rank has joined.
  int pes() const { return pes_; }
  // Then, without MPS, all that waits for a peer would end the process.
  bool shares_gpus() const { return shares_gpus_; }

  // A collective that claims a slot that is free on all its ranks. It has a stage for the input,
  // and after that one for the output.
  std::shared_ptr<std::byte> claim_stages(const Steps& steps);
  void keep_for_good(std::shared_ptr<std::byte> stages);

  // Destroying a team waits for the whole device, which would invalidate another thread's capture.
  // So it is left to whoever forms the next team, under lock(), and must wait like that anyway.
  void retire(Team team);
  void destroy_retired_teams();

  // A collective of all PEs. It first frees the arrays that nobody holds.
  std::shared_ptr<Array> allocate(const Steps& steps, size_t bytes);
  bool is_symmetric(ConstBuffer buffer);

 private:
  void start(const Steps& steps);
  std::byte* allocate_together(const Steps& steps, size_t bytes);
  void reclaim(const Steps& steps);

  std::mutex calls_;
  std::mutex set_up_;
  std::atomic<bool> started_{false};
  std::atomic<int> tries_{0};  // each needs a finalize, even if it failed

  // Changed only by a start or a finalize, under `set_up_`.
  Token job_{};  // zeros unless it runs
  Device device_{};
  int pe_ = -1;
  int pes_ = 0;
  bool shares_gpus_ = false;
  std::byte* slots_ = nullptr;

  std::mutex books_;
  std::bitset<kSlots> claimed_;
  std::vector<std::shared_ptr<std::byte>> kept_;
  std::vector<Team> retired_;
  std::vector<std::shared_ptr<Array>> arrays_;  // in the same order on all PEs
};

// A collective of the team of `pes`, which must be all of them.
std::unique_ptr<Allocation> allocate_array(const Steps& steps, const Device& device,
                                           const std::vector<int>& pes, size_t bytes);

// Communicator::allocate and the one-sided calls, for the team of `pes`.
std::unique_ptr<OneSided> open_window(const GpuContext& context, std::vector<int> pes,
                                      Watchdog& watch);

// Throws `unsupported` if Runtime::shares_gpus().
void require_own_gpus();

}  // namespace unisono::internal::nvshmem
