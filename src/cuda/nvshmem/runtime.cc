// Starts and finalizes the process's NVSHMEM job, and manages its heap.
#include "cuda/nvshmem/runtime.hpp"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "cuda/driver/device_array.hpp"
#include "cuda/platform.hpp"
#include "os/task.hpp"

namespace unisono::internal {
namespace nvshmem {
namespace {

std::unique_lock<std::mutex> lock_within(std::mutex& mutex, Millis timeout) {
  std::unique_lock lock(mutex, std::try_to_lock);
  WaitDeadline deadline(timeout);
  for (Backoff backoff; !lock && !lock.try_lock(); backoff.pause()) {
    if (deadline.has_expired())
      throw Error(Code::timeout, "an earlier NVSHMEM call in this process has not returned");
  }
  return lock;
}

}  // namespace

Runtime& Runtime::get() { return per_process<Runtime>(); }

std::unique_lock<std::mutex> Runtime::lock(Millis timeout) { return lock_within(calls_, timeout); }

void Runtime::together(const Steps& steps, std::string_view name, std::function<void()> work) {
  std::optional<Task> task;
  steps.together([&] {
    task.emplace([this, device = device_, timeout = steps.timeout(), work = std::move(work)] {
      const auto held = lock(timeout);
      const ScopedCudaContext in_context(device);
      work();
    });
  });
  const auto cause =
      caught([&] { steps.until(name, [&] { return task->ends_within(Millis(1)); }); });
  if (!cause) return;
  // This rank's `work` is most likely about to fail too. Wait for it, so that a retry does not
  // overtake it.
  caught([&] { task->ends_within(Millis(1000)); });
  throw Error(*cause);
}

std::vector<int> Runtime::join(const GpuRankInfo& info) {
  struct Membership {
    Token job;
    int pe;
  };
  const Steps steps = info.steps();
  if (std::cmp_greater(steps.size(), kStageBytes / 16))
    throw Error(Code::unsupported,
                fmt::format("the nvshmem backend is for up to {} ranks", kStageBytes / 16));
  const std::vector<Token> processes = steps.gather(process_identity);
  if (std::set(processes.begin(), processes.end()).size() != processes.size())
    throw Error(Code::unsupported, "NVSHMEM needs a process for each rank");

  std::unique_lock<std::mutex> setting_up;
  const std::vector<Membership> memberships = steps.gather([&] {
    library();
    setting_up = lock_within(set_up_, steps.timeout());
    if (job_ != Token() && device_.handle != info.device.handle)
      reject("NVSHMEM runs on another GPU in this process, and can have only one");
    device_ = info.device;
    return Membership{job_, pe_};
  });
  if (std::ranges::any_of(memberships,
                          [&](const Membership& membership) { return membership.job != job_; })) {
    throw Error(
        Code::unsupported,
        "these ranks are not of one NVSHMEM job. Its first communicator must have every process");
  }
  if (job_ == Token()) start(steps);
  return steps.gather([&] { return pe_; });
}

void Runtime::start(const Steps& steps) {
  // NVSHMEM keeps a pointer to the id, so the id lives on the heap with the attributes.
  struct Start {
    UniqueId id;
    Attributes attributes = {};
  };
  const auto start = std::make_shared<Start>(steps.gather([&] {
    const auto held = lock(steps.timeout());
    if (library().nvshmemx_init_status() != Status::not_started) {
      if (tries_ == 0)
        throw Error(Code::unsupported, "other code in this process has started NVSHMEM");
      if (pe_ != steps.rank() || pes_ != steps.size())
        reject("NVSHMEM is half started, so a second try needs the ranks of the first");
    }
    // Otherwise NVSHMEM hands collectives to a blocking NCCL communicator, and exits the process on
    // an NCCL error.
    setenv("NVSHMEM_DISABLE_NCCL", "1", /*replace=*/0);
    // From 3.5, each team would have 15 copies on a switch, and NVSHMEM exits as its slots run out.
    setenv("NVSHMEM_MAX_CTAS", "1", /*replace=*/0);
    UniqueId id;
    if (steps.rank() == 0) UNISONO_NVSHMEM(nvshmemx_get_uniqueid, &id);
    return id;
  })[0]);
  pe_ = steps.rank();
  pes_ = steps.size();
  together(steps, "starting NVSHMEM", [this, start, pe = pe_, pes = pes_] {
    UNISONO_NVSHMEM(nvshmemx_set_attr_uniqueid_args, pe, pes, &start->id, &start->attributes);
    ++tries_;
    UNISONO_NVSHMEM(nvshmemx_hostlib_init_attr, kStartWithUniqueId, &start->attributes);
    if (library().nvshmemx_init_status() < Status::started)
      throw Error(Code::system, "NVSHMEM could not set up its GPU. NVSHMEM_DEBUG=WARN shows why");
  });
  const std::vector<Status> states = steps.gather([&] {
    const auto held = lock(steps.timeout());
    return library().nvshmemx_init_status();
  });
  shares_gpus_ = std::ranges::count(states, Status::gpus_shared) != 0;
  slots_ = allocate_together(steps, kSlots * 2 * kStageBytes);
  job_ = steps.gather(random_token)[0];
  started_ = true;
}

void Runtime::finalize(Millis timeout) {
  const auto setting_up = lock_within(set_up_, timeout);
  if (job_ == Token()) return;
  if (const std::scoped_lock state_lock(state_mutex_);
      claimed_.any() ||
      std::ranges::any_of(arrays_, [](const auto& array) { return array->held.load(); })) {
    reject(
        "finalize: an NVSHMEM communicator or array is still alive, or a communicator has failed");
  }
  job_ = {};
  started_ = false;
  arrays_.clear();
  retired_.clear();
  const Task task([this, timeout, device = device_] {
    const auto held = lock(timeout);
    const ScopedCudaContext in_context(device);
    for (; tries_ > 0; --tries_) library().nvshmemx_hostlib_finalize();
  });
  if (!task.ends_within(std::min<Millis>(timeout, std::chrono::years(1))))
    throw Error(Code::timeout, "finalize: not all of NVSHMEM's processes have called it");
}

std::shared_ptr<std::byte> Runtime::claim_stages(const Steps& steps) {
  std::bitset<kSlots> taken;
  for (const auto& theirs :
       steps.gather([&] { return (std::scoped_lock(state_mutex_), std::bitset(claimed_)); }))
    taken |= theirs;
  std::shared_ptr<std::byte> stages;
  steps.together([&] {
    size_t slot = 0;
    while (slot < kSlots && taken[slot]) ++slot;
    if (slot == kSlots)
      throw Error(Code::out_of_memory,
                  fmt::format("there can be {} NVSHMEM communicators at a time", kSlots));
    if (const std::scoped_lock state_lock(state_mutex_); std::as_const(claimed_)[slot]) {
      reject("NVSHMEM communicators must be made one at a time");
    } else {
      claimed_.set(slot);
    }
    stages.reset(slots_ + (slot * 2 * kStageBytes), [this, slot](std::byte* /*stages*/) {
      const std::scoped_lock state_lock(state_mutex_);
      claimed_.reset(slot);
    });
  });
  return stages;
}

void Runtime::leak(std::shared_ptr<std::byte> stages) {
  const std::scoped_lock state_lock(state_mutex_);
  leaked_.push_back(std::move(stages));
}

void Runtime::retire(Team team) {
  const std::scoped_lock state_lock(state_mutex_);
  retired_.push_back(team);
}

void Runtime::destroy_retired_teams() {
  const std::vector<Team> teams = (std::scoped_lock(state_mutex_), std::exchange(retired_, {}));
  for (const Team team : teams) library().nvshmem_team_destroy(team);
}

std::byte* Runtime::allocate_together(const Steps& steps, size_t bytes) {
  constexpr size_t kPage = 4096;
  const auto data = std::make_shared<void*>();
  together(steps, "nvshmem_align",
           [data, bytes] { *data = library().nvshmem_align(kPage, bytes); });
  // Checked in a step of its own, so that the error names every rank without room, not just the
  // first.
  steps.together([&] {
    if (*data == nullptr)
      throw Error(Code::out_of_memory,
                  fmt::format("NVSHMEM's heap has no room for {}", format_size(bytes)));
  });
  return static_cast<std::byte*>(*data);
}

void Runtime::reclaim(const Steps& steps) {
  constexpr size_t kBatch = 1024;
  const auto arrays = (std::scoped_lock(state_mutex_), std::vector(arrays_));
  for (size_t first = 0; first < arrays.size(); first += kBatch) {
    const auto batch = window(std::span(arrays), first, kBatch);
    std::bitset<kBatch> held;
    for (size_t i = 0; i < batch.size(); ++i) held[i] = batch[i]->held;
    for (const auto& theirs : steps.gather([&] { return held; })) held |= theirs;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (held[i]) continue;
      together(steps, "nvshmem_free", [data = batch[i]->data] { library().nvshmem_free(data); });
      const std::scoped_lock state_lock(state_mutex_);
      std::erase(arrays_, batch[i]);
    }
  }
}

std::shared_ptr<Array> Runtime::allocate(const Steps& steps, size_t bytes) {
  std::unique_lock<std::mutex> setting_up;
  steps.together([&] { setting_up = lock_within(set_up_, steps.timeout()); });
  reclaim(steps);
  auto array = std::make_shared<Array>(allocate_together(steps, std::max<size_t>(bytes, 1)), bytes);
  const std::scoped_lock state_lock(state_mutex_);
  return arrays_.emplace_back(std::move(array));
}

bool Runtime::is_symmetric(ConstBuffer buffer) {
  const std::scoped_lock state_lock(state_mutex_);
  return std::ranges::any_of(arrays_, [&](const auto& array) {
    return array->held && lies_within(buffer, {array->data, array->bytes});
  });
}

void require_own_gpus() {
  if (!Runtime::get().shares_gpus()) return;
  throw Error(Code::unsupported,
              "ranks share a GPU without MPS, and NVSHMEM then offers only put, get and signals "
              "that nothing waits for");
}

}  // namespace nvshmem

std::unique_ptr<Allocation> allocate_on_nvshmem(Backend& host, const Options& options,
                                                size_t bytes) {
  GpuRankInfo info{host, options, {}};
  const Steps steps(host, options.timeout, Collective::allocate);
  const auto refusal = caught([&] {
    check_array(bytes, DType::u8);
    info.device = Device::open(options.device);
  });
  steps.require_same_array(bytes, DType::u8, refusal ? &*refusal : nullptr);
  return nvshmem::allocate_array(steps, info.device, nvshmem::Runtime::get().join(info), bytes);
}

bool has_nvshmem_started() { return nvshmem::Runtime::get().has_started(); }

void finalize_nvshmem(Millis timeout) { nvshmem::Runtime::get().finalize(timeout); }

}  // namespace unisono::internal
