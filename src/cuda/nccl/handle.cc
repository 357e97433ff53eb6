// Creates, splits and releases NCCL communicators, and registers memory with them.
#include "cuda/nccl/handle.hpp"

#include <set>
#include <thread>

#include "core/wait.hpp"
#include "cuda/driver/device_array.hpp"
#include "os/task.hpp"

namespace unisono::internal::nccl {
namespace {

// Releasing a communicator may wait for other processes and for captured graphs. After this long
// the caller returns, and the release continues on a thread of its own.
constexpr Millis kTimeToRelease{1000};

bool must_block() { return library().version < kOldestNonBlocking; }

// An exit destroys NCCL's own state, so it gives the releases that are under way some more time.
std::shared_ptr<void> hold_up_exit() {
  static constexpr Millis kTimeAtExit{5000};
  struct Releases {
    std::shared_ptr<void> token = std::make_shared<char>();
  };
  static const int is_registered = std::atexit([] {
    Backoff backoff;
    for (const Deadline limit(kTimeAtExit);
         per_process<Releases>().token.use_count() > 1 && !limit.expired();)
      backoff.pause();
  });
  std::ignore = is_registered;
  return per_process<Releases>().token;
}

Config config_for(const Options& options) {
  Config config;
  config.blocking = options.blocking_communicators || must_block() ? 1 : 0;
  config.split_share = options.share_on_split ? 1 : 0;
  if (options.max_channels > 0) {
    config.min_blocks = 1;
    config.max_blocks = options.max_channels;
  }
  return config;
}

bool is_ready(Comm comm) {
  Result state{};
  UNISONO_NCCL(ncclCommGetAsyncError, comm, &state);
  return check(state, "NCCL");
}

}  // namespace

void Core::exclusively(FunctionRef<void()> body) {
  const std::scoped_lock lock(mutex);
  if (released) throw Error(Code::aborted, "NCCL was aborted");
  body();
}

bool Core::is_idle() {
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (released || *shared_abort_flag)
    throw Error(Code::aborted, "NCCL was aborted, for a communicator that shares its resources");
  return lock && is_ready(comm);
}

void Core::group(CUstream stream, GroupBody body, FunctionRef<void()> waiting) {
  bool ordered = false;
  exclusively([&] {
    UNISONO_NCCL(ncclGroupStart);
    const auto cause = caught([&] { body(comm, stream); });
    const Result result = library().ncclGroupEnd();
    if (cause) throw Error(*cause);
    ordered = check(result, "ncclGroupEnd");
  });
  // Wait until NCCL has enqueued the group. That takes microseconds, unless NCCL must first connect
  // to a peer. There is no time-out here: the Watchdog, or the set-up step, keeps the deadline, and
  // ends this wait by releasing the communicator.
  const Deadline spin_time(Millis(2));
  for (Backoff backoff; !ordered && !is_idle();) {
    if (!spin_time.expired()) {
      std::this_thread::yield();
      continue;
    }
    waiting();
    backoff.pause();
  }
}

std::unique_ptr<Handle> Handle::create(const GpuRankInfo& info) {
  const Steps steps = info.steps();
  const UniqueId id = steps.gather([&] {
    UniqueId made{};
    library();
    if (steps.rank() == 0) UNISONO_NCCL(ncclGetUniqueId, &made);
    return made;
  })[0];
  std::unique_ptr<Handle> handle;
  steps.together([&] { handle = std::make_unique<Handle>(info); });
  handle->set_up("starting NCCL", [id, rank = steps.rank(), size = steps.size(),
                                   config = config_for(info.options)](Core& core) mutable {
    core.exclusively(
        [&] { UNISONO_NCCL(ncclCommInitRankConfig, &core.comm, size, id, rank, &config); });
  });
  handle->connect_early();
  handle->ready_ = true;
  return handle;
}

std::unique_ptr<Handle> Handle::split(int color, const GpuRankInfo* part) {
  const Steps steps = info_.steps();
  std::unique_ptr<Handle> handle;
  steps.together([&] {
    if (part != nullptr) handle = std::make_unique<Handle>(*part);
  });
  const auto cause = caught([&] {
    set_up("splitting NCCL",
           [color = part != nullptr ? color : kNoColor,
            key = part != nullptr ? part->control.rank() : 0,
            config = config_for((part != nullptr ? *part : info_).options)](Core& core) mutable {
             core.exclusively([&] {
               UNISONO_NCCL(ncclCommSplit, core.comm, color, key, &core.split_result, &config);
             });
           });
    steps.until("splitting NCCL", [&] {
      bool finished = part == nullptr;
      core_->exclusively(
          [&] { finished |= core_->split_result != nullptr && is_ready(core_->split_result); });
      return finished;
    });
    steps.together([&] {
      if (part == nullptr) return;
      core_->exclusively([&] { std::swap(handle->core_->comm, core_->split_result); });
      if (info_.options.share_on_split) handle->core_->shared_abort_flag = core_->shared_abort_flag;
      handle->connect_early();
      handle->ready_ = true;
    });
  });
  if (!cause) return handle;
  // After a failed split, only an abort frees the parent's communicator, so the parent group fails.
  info_.control.health().fail(*cause);
  throw info_.control.health().failure().value_or(*cause);
}

Handle::Handle(GpuRankInfo info)
    : info_(std::move(info)), core_(std::make_shared<Core>(info_.device)) {
  const ScopedCudaContext in_context(info_.device);
  CUdeviceptr address = 0;
  UNISONO_CUDA(cuMemAlloc, &address, 1);
  core_->resources.release_with(driver().cuMemFree, address);
  token_ = reinterpret_cast<void*>(address);
  core_->side_stream = create_stream(core_->resources);
  core_->event = create_event(core_->for_event);
}

Handle::~Handle() {
  caught([&] { release(!ready_ || info_.control.health().failure()); });
}

void Handle::set_up(std::string_view name, std::function<void(Core&)> work) {
  const Steps steps = info_.steps();
  std::optional<Task> task;
  steps.together([&] {
    task.emplace([core = core_, work = std::move(work)] {
      const ScopedCudaContext in_context(core->device);
      work(*core);
    });
  });
  steps.until(name, [&] { return task->ends_within(Millis(1)) && core_->is_idle(); });
}

void Handle::connect_early() {
  constexpr size_t kLargestCall = 256 << 20;
  constexpr size_t kSmallestScratch = 1 << 20;
  const Steps steps = info_.steps();
  const std::vector<Token> processes = steps.gather(process_identity);
  shares_processes_ = std::set(processes.begin(), processes.end()).size() != processes.size();
  // In blocking mode, nothing could end a call that waits to connect.
  if (!shares_processes_ &&
      std::ranges::count(steps.gather([] { return must_block() ? 1 : 0; }), 1) == 0)
    return;

  std::shared_ptr<void> scratch;
  const size_t bytes = std::ranges::min(steps.gather([&] {
    size_t size = 0;
    UNISONO_CUDA(cuDeviceTotalMem, &size, info_.device.handle);
    size = std::min(kLargestCall, size / 256);
    // On a GPU that is nearly full, retry with less scratch memory, and so with smaller calls.
    for (; size > kSmallestScratch && !scratch; size /= scratch ? 1 : 4)
      caught([&] { scratch = allocate_device_memory(size, info_.device); });
    if (!scratch) scratch = allocate_device_memory(size, info_.device);
    // Listed as a registration, so that the scratch memory outlives NCCL's kernels even if set-up
    // fails.
    core_->exclusively([&] { core_->registrations.push_back({{}, scratch, nullptr}); });
    return size;
  }));
  set_up("connecting NCCL", [rank = steps.rank(), size = steps.size(),
                             memory = Bytes(static_cast<std::byte*>(scratch.get()), bytes)](
                                Core& core) { connect_all(core, rank, size, memory); });
  core_->exclusively([&] { core_->registrations.clear(); });
}

// NCCL launches from a thread of its own, on which CU_STREAM_PER_THREAD names a different stream.
// Calls on that stream therefore run on the side stream, ordered by an event before and after.
void Handle::group(CUstream stream, GroupBody body) {
  const auto poll_interrupt = [&] {
    if (is_interrupted(info_.options))
      info_.control.health().fail(interruption(info_.control.rank()));
  };
  if (stream != CU_STREAM_PER_THREAD) return core_->group(stream, body, poll_interrupt);
  const auto order_streams = [&](CUstream from, CUstream to) {
    UNISONO_CUDA(cuEventRecord, core_->event, from);
    UNISONO_CUDA(cuStreamWaitEvent, to, core_->event, 0);
  };
  order_streams(stream, core_->side_stream);
  core_->group(core_->side_stream, body, poll_interrupt);
  order_streams(core_->side_stream, stream);
}

// Nothing is registered if some process has several ranks. With an NVSwitch, each call on
// registered memory waits on the host for the other ranks' calls, so one thread could not drive
// several ranks.
void Handle::register_memory(const std::shared_ptr<void>& memory, size_t bytes) {
  std::shared_ptr<void> allocation = allocation_behind(memory);
  if (!allocation || shares_processes_) return;
  free_unused_memory();
  when_idle([&] {
    void* handle = nullptr;
    UNISONO_NCCL(ncclCommRegister, core_->comm, memory.get(), bytes, &handle);
    core_->registrations.push_back({memory, std::move(allocation), handle});
  });
}

void Handle::register_array(const std::shared_ptr<void>& memory, size_t bytes) {
  const auto has_windows = [] { return library().ncclCommWindowRegister != nullptr ? 1 : 0; };
  if (std::ranges::min(info_.steps().gather(has_windows)) == 0)
    return info_.steps().together([&] { register_memory(memory, bytes); });
  set_up("registering a window",
         [entry = Core::Registration{memory,
                                     allocation_behind(memory),
                                     nullptr,
                                     {static_cast<std::byte*>(memory.get()), bytes},
                                     ++windows_}](Core& core) {
           core.exclusively([&] {
             // NCCL writes the handle after the call has returned.
             void*& window = core.registrations.emplace_back(entry).handle;
             UNISONO_NCCL(ncclCommWindowRegister, core.comm, entry.window.data(),
                          entry.window.size(), &window, kSymmetricWindow);
           });
         });
}

uint64_t Handle::place_of(const Call& call) const {
  const bool has_symmetric_kernel = call.collective == Collective::all_reduce ||
                                    call.collective == Collective::reduce_scatter ||
                                    call.collective == Collective::all_gather;
  uint64_t hash = 0;
  if (windows_ == 0 || !has_symmetric_kernel || call.in.list || call.out.list) return hash;
  // In place, a rank's own block lies at another offset on each.
  const ConstBuffer in = call.in.whole;
  const ConstBuffer out = call.out.whole;
  const bool is_within = in.bytes() < out.bytes()
                             ? lies_within(in, bytes_of(call.out.whole))
                             : lies_within(out, {call.in.block(0).data(), in.bytes()});
  const std::scoped_lock lock(core_->mutex);
  for (const Core::Registration& known : core_->registrations) {
    for (const ConstBuffer buffer : {in, out}) {
      if (is_within && buffer.bytes() < call.bytes()) continue;
      if (buffer.count() == 0 || !lies_within(buffer, known.window)) continue;
      hash = scramble(scramble(hash + known.window_number) +
                      (static_cast<const std::byte*>(buffer.data()) - known.window.data()));
    }
  }
  return hash;
}

void Handle::free_unused_memory() {
  when_idle([&] {
    std::erase_if(core_->registrations, [&](const Core::Registration& old) {
      if (!old.user.expired()) return false;
      return !old.window.empty() ? UNISONO_NCCL(ncclCommWindowDeregister, core_->comm, old.handle)
                                 : UNISONO_NCCL(ncclCommDeregister, core_->comm, old.handle);
    });
  });
}

// Runs `body` once NCCL has no call in progress, such as another thread's send. The Watchdog keeps
// that call's deadline, so this loop needs none.
void Handle::when_idle(FunctionRef<void()> body) {
  const ScopedCudaContext in_context(info_.device);
  for (Backoff backoff;; backoff.pause()) {
    bool is_idle = false;
    core_->exclusively([&] {
      is_idle = is_ready(core_->comm);
      if (is_idle) body();
    });
    if (is_idle) return;
  }
}

void Handle::report_faults() { core_->is_idle(); }

void Handle::abort() { release(true); }

// NCCL must not be aborted while a thread is inside it, which in blocking mode can be for ever. So
// the release waits for the lock on a thread that can be left behind.
void Handle::release(bool aborts) {
  if (core_->released.exchange(true)) return;
  if (aborts) *core_->shared_abort_flag = true;
  const Task task([core = core_, aborts, held = hold_up_exit()] {
    const std::scoped_lock lock(core->mutex);
    if (core->comm == nullptr) return;
    const ScopedCudaContext in_context(core->device);
    // No ncclCommFinalize: in non-blocking mode it synchronises on a thread of NCCL's, whose
    // capture mode would spoil another thread's capture. These two run on this thread.
    aborts ? library().ncclCommAbort(core->comm) : library().ncclCommDestroy(core->comm);
    if (core->split_result != nullptr) library().ncclCommAbort(core->split_result);
    core->registrations.clear();
    // A call that raced with the abort may still be using the stream, and to free memory waits for
    // the device. So an abort leaks both.
    aborts ? core->resources.leak() : core->resources.release();
  });
  task.ends_within(kTimeToRelease);
}

}  // namespace unisono::internal::nccl
