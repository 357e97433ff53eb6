#include "cuda/nccl/handle.hpp"

#include <thread>

#include "base/errand.hpp"

namespace unisono::internal::nccl {
namespace {

// Releasing may wait for other processes and for captured graphs. It then goes on without us.
constexpr Millis kTimeToRelease{1000};

Config config_for(const Options& options) {
  Config config;
  config.split_share = options.share_on_split ? 1 : 0;
  if (options.max_channels > 0) {
    config.fewest_blocks = 1;
    config.max_blocks = options.max_channels;
  }
  return config;
}

bool has_settled(Comm comm) {
  Result state{};
  UNISONO_NCCL(ncclCommGetAsyncError, comm, &state);
  return check(state, "NCCL");
}

}  // namespace

std::unique_ptr<Handle> Handle::create(const Site& site) {
  const Steps steps = site.steps();
  const UniqueId id = steps.gather([&] {
    UniqueId made{};
    library();
    if (steps.rank() == 0) UNISONO_NCCL(ncclGetUniqueId, &made);
    return made;
  })[0];
  std::unique_ptr<Handle> handle;
  steps.together([&] { handle = std::make_unique<Handle>(site); });
  steps.together([&] {
    const InContext in_context(site.device);
    Config config = config_for(site.options);
    UNISONO_NCCL(ncclCommInitRankConfig, handle->comm_.get(), steps.size(), id, steps.rank(),
                 &config);
  });
  steps.until("starting NCCL", [&] { return handle->is_idle(); });
  handle->ready_ = true;
  return handle;
}

std::unique_ptr<Handle> Handle::split(int color, const Site* part) {
  const Steps steps = site_.steps();
  std::unique_ptr<Handle> handle;
  steps.together([&] {
    if (part != nullptr) handle = std::make_unique<Handle>(*part);
  });
  const auto made = std::make_shared<Comm>();
  const auto cause = caught([&] {
    steps.together([&] {
      const InContext in_context(site_.device);
      const std::scoped_lock lock(mutex_);
      if (released_) throw Error(Code::aborted, "NCCL was aborted");
      Config config = config_for(part != nullptr ? part->options : site_.options);
      unfinished_part_ = made;
      UNISONO_NCCL(ncclCommSplit, *comm_, part != nullptr ? color : kNoColor,
                   part != nullptr ? part->control.rank() : 0, made.get(), &config);
    });
    steps.until("splitting NCCL", [&] {
      return is_idle() && (part == nullptr || (*made != nullptr && has_settled(*made)));
    });
  });
  if (cause) {
    // Only an abort gets the parent's communicator out of a split that has failed.
    site_.control.fail(*cause);
    throw Error(*cause);
  }
  if (const std::scoped_lock lock(mutex_); !released_) {
    unfinished_part_ = nullptr;
  } else {
    throw site_.control.failure().value();
  }
  if (part == nullptr) return nullptr;

  handle->comm_ = made;
  handle->ready_ = true;
  if (site_.options.share_on_split) handle->family_aborted_ = family_aborted_;
  return handle;
}

Handle::Handle(Site site)
    : site_(std::move(site)), resources_(std::make_shared<Resources>(site_.device)) {
  const InContext in_context(site_.device);
  CUdeviceptr address = 0;
  UNISONO_CUDA(cuMemAlloc, &address, 1);
  resources_->release_with(driver().cuMemFree, address);
  token_ = reinterpret_cast<void*>(address);
  side_stream_ = create_stream(*resources_);
  UNISONO_CUDA(cuEventCreate, &crossing_, CU_EVENT_DISABLE_TIMING);
  resources_->release_with(driver().cuEventDestroy, crossing_);
}

Handle::~Handle() {
  caught([&] { release(!ready_ || site_.control.failure()); });
}

bool Handle::is_idle() {
  const std::scoped_lock lock(mutex_);
  if (released_ || *family_aborted_)
    throw Error(Code::aborted, "NCCL was aborted, for a communicator that shares its resources");
  return has_settled(*comm_);
}

// NCCL launches from a thread of its own, where the per-thread stream's handle means another
// stream.
void Handle::group(CUstream stream, FunctionRef<void(Comm, CUstream)> body) {
  if (stream != CU_STREAM_PER_THREAD) return group_on(stream, body);
  const auto cross = [&](CUstream from, CUstream to) {
    UNISONO_CUDA(cuEventRecord, crossing_, from);
    UNISONO_CUDA(cuStreamWaitEvent, to, crossing_, 0);
  };
  cross(stream, side_stream_);
  group_on(side_stream_, body);
  cross(side_stream_, stream);
}

void Handle::group_on(CUstream stream, FunctionRef<void(Comm, CUstream)> body) {
  {
    const std::scoped_lock lock(mutex_);
    if (released_) throw Error(Code::aborted, "NCCL was aborted");
    UNISONO_NCCL(ncclGroupStart);
    const auto cause = caught([&] { body(*comm_, stream); });
    const Result result = library().ncclGroupEnd();
    if (cause) throw Error(*cause);
    if (check(result, "ncclGroupEnd")) return;
  }
  // That takes microseconds, unless it first connects to a peer. The Watch keeps the deadline.
  const Deadline eagerness(Millis(2));
  for (Backoff backoff; !is_idle();)
    eagerness.expired() ? backoff.pause() : std::this_thread::yield();
}

void Handle::report_faults() {
  if (const auto cause = caught([&] { is_idle(); }))
    site_.control.fail(blame("a call on the GPU", site_.control.rank(), *cause));
}

void Handle::abort() { release(true); }

void Handle::release(bool aborts) {
  std::unique_lock lock(mutex_);
  if (std::exchange(released_, true) || *comm_ == nullptr) return;
  if (aborts) *family_aborted_ = true;
  const Errand errand([comm = *comm_, part = unfinished_part_, aborts,
                       resources = std::move(resources_), device = site_.device,
                       timeout = site_.options.timeout]() mutable {
    // A call that met the abort may still be recording its event, so a failure keeps these.
    if (aborts) resources->keep_for_good();
    const auto last = std::move(resources);
    const InContext in_context(device);
    const auto finalize = [&] {
      UNISONO_NCCL(ncclCommFinalize, comm);
      const Deadline deadline(timeout);
      for (Backoff backoff; !has_settled(comm); backoff.pause()) {
        if (deadline.expired()) throw Error(Code::timeout, "ncclCommFinalize");
      }
    };
    aborts || caught(finalize) ? library().ncclCommAbort(comm) : library().ncclCommDestroy(comm);
    if (part && *part != nullptr) library().ncclCommAbort(*part);
  });
  lock.unlock();
  errand.ends_within(kTimeToRelease);
}

}  // namespace unisono::internal::nccl
