#include "cuda/nccl/handle.hpp"

#include <set>
#include <thread>

#include "core/wait.hpp"
#include "os/task.hpp"

namespace unisono::internal::nccl {
namespace {

// Releasing may wait for other processes and for captured graphs. It then goes on without us.
constexpr Millis kTimeToRelease{1000};

Config config_for(const Options& options) {
  Config config;
  config.blocking = options.blocking_communicators ? 1 : 0;
  config.split_share = options.share_on_split ? 1 : 0;
  if (options.max_channels > 0) {
    config.fewest_blocks = 1;
    config.max_blocks = options.max_channels;
  }
  return config;
}

void require_version_for(const Options& options) {
  if (library().version >= kOldestNonBlocking || options.blocking_communicators) return;
  throw Error(Code::unsupported,
              library().title +
                  " is too old for non-blocking calls. Install 2.27 or later, or "
                  "set Options::blocking_communicators");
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
  if (released || *family_aborted)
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
  // That takes microseconds, unless it first connects to a peer. Whoever keeps the deadline ends
  // this wait by releasing the communicator.
  const Deadline eagerness(Millis(2));
  for (Backoff backoff; !ordered && !is_idle();) {
    if (!eagerness.expired()) {
      std::this_thread::yield();
      continue;
    }
    waiting();
    backoff.pause();
  }
}

std::unique_ptr<Handle> Handle::create(const GpuContext& context) {
  const Steps steps = context.steps();
  const UniqueId id = steps.gather([&] {
    UniqueId made{};
    require_version_for(context.options);
    if (steps.rank() == 0) UNISONO_NCCL(ncclGetUniqueId, &made);
    return made;
  })[0];
  std::unique_ptr<Handle> handle;
  steps.together([&] { handle = std::make_unique<Handle>(context); });
  handle->set_up("starting NCCL", [id, rank = steps.rank(), size = steps.size(),
                                   config = config_for(context.options)](Core& core) mutable {
    core.exclusively(
        [&] { UNISONO_NCCL(ncclCommInitRankConfig, &core.comm, size, id, rank, &config); });
  });
  handle->connect_if_shared();
  handle->ready_ = true;
  return handle;
}

std::unique_ptr<Handle> Handle::split(int color, const GpuContext* part) {
  const Steps steps = context_.steps();
  std::unique_ptr<Handle> handle;
  steps.together([&] {
    if (part == nullptr) return;
    require_version_for(part->options);
    handle = std::make_unique<Handle>(*part);
  });
  const auto cause = caught([&] {
    set_up("splitting NCCL",
           [color = part != nullptr ? color : kNoColor,
            key = part != nullptr ? part->control.rank() : 0,
            config = config_for((part != nullptr ? *part : context_).options)](Core& core) mutable {
             core.exclusively([&] {
               UNISONO_NCCL(ncclCommSplit, core.comm, color, key, &core.unfinished_part, &config);
             });
           });
    steps.until("splitting NCCL", [&] {
      bool settled = part == nullptr;
      core_->exclusively([&] {
        settled |= core_->unfinished_part != nullptr && is_ready(core_->unfinished_part);
      });
      return settled;
    });
    steps.together([&] {
      if (part == nullptr) return;
      core_->exclusively([&] { std::swap(handle->core_->comm, core_->unfinished_part); });
      if (context_.options.share_on_split) handle->core_->family_aborted = core_->family_aborted;
      handle->connect_if_shared();
      handle->ready_ = true;
    });
  });
  if (!cause) return handle;
  // Only an abort gets the parent's communicator out of a split that has failed.
  context_.control.health().fail(*cause);
  throw context_.control.health().failure().value_or(*cause);
}

Handle::Handle(GpuContext context)
    : context_(std::move(context)), core_(std::make_shared<Core>(context_.device)) {
  const InContext in_context(context_.device);
  CUdeviceptr address = 0;
  UNISONO_CUDA(cuMemAlloc, &address, 1);
  core_->resources.release_with(driver().cuMemFree, address);
  token_ = reinterpret_cast<void*>(address);
  core_->side_stream = create_stream(core_->resources);
  core_->event = create_event(core_->resources);
}

Handle::~Handle() {
  caught([&] { release(!ready_ || context_.control.health().failure()); });
}

void Handle::set_up(std::string_view name, std::function<void(Core&)> work) {
  const Steps steps = context_.steps();
  std::optional<Task> task;
  steps.together([&] {
    task.emplace([core = core_, work = std::move(work)] {
      const InContext in_context(core->device);
      work(*core);
    });
  });
  steps.until(name, [&] { return task->ends_within(Millis(1)) && core_->is_idle(); });
}

void Handle::connect_if_shared() {
  constexpr size_t kLargestCall = 256 << 20;
  constexpr size_t kSmallestScratch = 1 << 20;
  const Steps steps = context_.steps();
  const std::vector<Token> processes = steps.gather(process_identity);
  shares_processes_ = std::set(processes.begin(), processes.end()).size() != processes.size();
  if (!shares_processes_) return;

  std::shared_ptr<void> scratch;
  const size_t bytes = std::ranges::min(steps.gather([&] {
    size_t size = 0;
    UNISONO_CUDA(cuDeviceTotalMem, &size, context_.device.handle);
    size = std::min(kLargestCall, size / 256);
    // A GPU that is nearly full gets by with smaller calls.
    for (; size > kSmallestScratch && !scratch; size /= scratch ? 1 : 4)
      caught([&] { scratch = allocate_plainly(size, context_.device); });
    if (!scratch) scratch = allocate_plainly(size, context_.device);
    // It counts as registered memory, so that it outlives NCCL's kernels even if this fails.
    core_->exclusively([&] { core_->registrations.push_back({{}, scratch, nullptr}); });
    return size;
  }));
  set_up("connecting NCCL", [rank = steps.rank(), size = steps.size(),
                             memory = Bytes(static_cast<std::byte*>(scratch.get()), bytes)](
                                Core& core) { connect_all(core, rank, size, memory); });
  core_->exclusively([&] { core_->registrations.clear(); });
}

// NCCL launches from a thread of its own, where the per-thread stream's handle means another
// stream.
void Handle::group(CUstream stream, GroupBody body) {
  const auto poll_interrupt = [&] {
    if (is_interrupted(context_.options))
      context_.control.health().fail(interruption(context_.control.rank()));
  };
  if (stream != CU_STREAM_PER_THREAD) return core_->group(stream, body, poll_interrupt);
  const auto cross = [&](CUstream from, CUstream to) {
    UNISONO_CUDA(cuEventRecord, core_->event, from);
    UNISONO_CUDA(cuStreamWaitEvent, to, core_->event, 0);
  };
  cross(stream, core_->side_stream);
  core_->group(core_->side_stream, body, poll_interrupt);
  cross(core_->side_stream, stream);
}

// With the switch, each call on registered memory waits on the host for the other ranks' calls. One
// thread could then not drive several ranks.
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

void Handle::free_unused_memory() {
  when_idle([&] {
    std::erase_if(core_->registrations, [&](const Core::Registration& old) {
      return old.user.expired() && UNISONO_NCCL(ncclCommDeregister, core_->comm, old.handle);
    });
  });
}

// Another thread's send may be under way, and the Watchdog keeps its deadline.
void Handle::when_idle(FunctionRef<void()> body) {
  const InContext in_context(context_.device);
  for (Backoff backoff;; backoff.pause()) {
    bool is_idle = false;
    core_->exclusively([&] {
      is_idle = is_ready(core_->comm);
      if (is_idle) body();
    });
    if (is_idle) return;
  }
}

void Handle::report_faults() {
  if (const auto cause = caught([&] { core_->is_idle(); }))
    context_.control.health().fail(blame("a call on the GPU", context_.control.rank(), *cause));
}

void Handle::abort() { release(true); }

// NCCL may not be aborted while a thread is inside, which in blocking mode can be for ever.
void Handle::release(bool aborts) {
  if (core_->released.exchange(true)) return;
  if (aborts) *core_->family_aborted = true;
  const Task task([core = core_, aborts, timeout = context_.options.timeout] {
    const std::scoped_lock lock(core->mutex);
    if (core->comm == nullptr) return;
    const InContext in_context(core->device);
    const auto finalize = [&] {
      UNISONO_NCCL(ncclCommFinalize, core->comm);
      const Deadline deadline(timeout);
      for (Backoff backoff; !is_ready(core->comm); backoff.pause()) {
        if (deadline.expired()) throw Error(Code::timeout, "ncclCommFinalize");
      }
    };
    aborts || caught(finalize) ? library().ncclCommAbort(core->comm)
                               : library().ncclCommDestroy(core->comm);
    if (core->unfinished_part != nullptr) library().ncclCommAbort(core->unfinished_part);
    core->registrations.clear();
    // A call that met the abort may still be recording its event, so a failure keeps these.
    aborts ? core->resources.keep_for_good() : core->resources.release();
  });
  task.ends_within(kTimeToRelease);
}

}  // namespace unisono::internal::nccl
