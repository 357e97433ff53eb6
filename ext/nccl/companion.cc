// The register of companions, their ends, and errors in NCCL's terms.
#include "companion.hpp"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>
#include <thread>
#include <utility>

namespace unisono::nccl {
namespace {

using namespace std::chrono_literals;

struct Process {
  std::mutex mutex;
  std::map<ncclComm_t, std::shared_ptr<Companion>> companions;
  std::set<std::string> said;
  std::string last_error;
};

// Never destroyed, since threads of the program may call NCCL as it exits.
Process& process = *new Process();

ncclResult_t result_of(Code code) {
  switch (code) {
    case Code::invalid_argument:
      return ncclInvalidArgument;
    case Code::mismatch:
    case Code::unsupported:
      return ncclInvalidUsage;
    case Code::timeout:
    case Code::peer_lost:
    case Code::aborted:
      return ncclRemoteError;
    default:
      return ncclSystemError;
  }
}

}  // namespace

void say_once(const std::string& text) {
  const std::scoped_lock lock(process.mutex);
  if (process.said.insert(text).second) std::fprintf(stderr, "unisono nccl: %s\n", text.c_str());
}

const char* last_error(ncclComm_t comm) {
  thread_local std::string text;
  text = (std::scoped_lock(process.mutex), process.last_error);
  return text.empty() ? real_last_error(comm) : text.c_str();
}

ncclResult_t report(const Error& error) {
  const std::string text = std::string(to_string(error.code())) + ": " + error.what();
  say_once(text);
  (std::scoped_lock(process.mutex), process.last_error = "Unisono: " + text);
  return result_of(error.code());
}

std::shared_ptr<Companion> Companion::of(ncclComm_t comm) {
  if (depth_in_nccl != 0) return nullptr;
  const std::scoped_lock lock(process.mutex);
  const auto found = process.companions.find(comm);
  return found != process.companions.end() ? found->second : nullptr;
}

Companion::Companion(bool blocks) : is_blocking(blocks) {
  const std::scoped_lock lock(process.mutex);
  process.last_error.clear();  // it would hide NCCL's own later errors for good
}

void Companion::stand_beside(ncclComm_t real) {
  (std::scoped_lock(mutex_), real_ = real);
  const std::scoped_lock lock(process.mutex);
  process.companions[real] = shared_from_this();
}

Options Companion::options() {
  Options options{.backend = "cuda", .name = "nccl"};
  if (const char* bytes = std::getenv("UNISONO_NCCL_VENDOR_ABOVE"))
    options.vendor_above = std::strtoull(bytes, nullptr, 10);
  if (options.vendor_above == 0) options.algorithm = Algorithm::vendor;
  // Whoever destroys the Communicator holds this companion meanwhile.
  options.abort_vendor = [this](const Error& error) { on_failure(error); };
  return options;
}

void Companion::adopt(Communicator communicator) {
  const std::string description = communicator.to_string();
  if (const size_t at = description.find("with NCCL alone");
      at != std::string::npos && communicator.rank() == 0) {
    say_once("calls are checked, but reductions have NCCL's bits: they run " +
             description.substr(at, description.rfind(", on GPU") - at));
  }
  const std::scoped_lock lock(mutex_);
  communicator_ = std::make_shared<Communicator>(std::move(communicator));
}

std::shared_ptr<Communicator> Companion::communicator() {
  return std::scoped_lock(mutex_), communicator_;
}

void Companion::set_work(std::shared_future<ncclResult_t> work) {
  const std::scoped_lock lock(mutex_);
  work_ = std::move(work);
}

void Companion::await_work() {
  const auto work = (std::scoped_lock(mutex_), work_);
  if (work.valid()) work.wait();
}

ncclResult_t Companion::await_real(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  for (int polls = 0; is_polling_ && !is_aborting_; ++polls) {
    if (const ncclResult_t asked = UNISONO_REAL(ncclCommGetAsyncError, comm, &state)) return asked;
    if (state != ncclInProgress) return state;
    polls < 1000 ? std::this_thread::yield() : std::this_thread::sleep_for(200us);
  }
  return ncclInternalError;
}

void Companion::note_call(const Future& call, cudaStream_t stream) {
  const bool is_captured = is_capturing(stream);
  const std::scoped_lock lock(mutex_);
  has_graphs_ |= is_captured;
  if (!is_captured) last_call_ = call;
}

ncclResult_t Companion::state_of_work() {
  if (!work_.valid()) return ncclSuccess;
  return work_.wait_for(0s) == std::future_status::ready ? work_.get() : ncclInProgress;
}

ncclResult_t Companion::failure_if_any() {
  const std::optional<Error> failure = (std::scoped_lock(mutex_), failure_);
  return failure ? tell(*failure) : ncclSuccess;
}

ncclResult_t Companion::admit() {
  if (const ncclResult_t failure = failure_if_any()) return failure;
  const ncclResult_t state = (std::scoped_lock(mutex_), state_of_work());
  if (state != ncclInProgress) return state;
  return report({Code::invalid_argument,
                 "a non-blocking communicator was used while its last call was in progress"});
}

ncclResult_t Companion::tell(const Error& error) {
  (std::scoped_lock(mutex_), is_released_ = true);
  changed_.notify_all();
  return report(error);
}

ncclResult_t Companion::async_error() {
  std::unique_lock lock(mutex_);
  if (failure_) return was_polled_ = true, report(*failure_);
  ncclResult_t state = state_of_work();
  const Future last = is_finalizing_ ? last_call_ : Future();
  lock.unlock();
  if (state != ncclSuccess) return state;
  if (!last.ready()) return ncclInProgress;
  const ncclResult_t asked = UNISONO_REAL(ncclCommGetAsyncError, real_, &state);
  return asked != ncclSuccess ? asked : state;
}

void Companion::on_failure(const Error& error) {
  // Some programs end by aborting their communicators, so that alone is not worth a message.
  const bool is_abort = error.code() == Code::aborted;
  std::unique_lock lock(mutex_);
  failure_ = error;
  if (!is_abort) report(error);
  const auto is_released = [&] { return is_released_; };
  changed_.wait_for(lock, has_graphs_ ? 10s : 2s, is_released);
  if (was_polled_) changed_.wait_for(lock, 2min, is_released);
  const auto is_unaware = [&] { return has_graphs_ && !was_polled_ && !is_released_; };
  if (is_abort && is_unaware()) {
    // The program may be idle, and about to end in good order.
    say_once(std::string(error.what()) + ", so any replay of a graph now waits");
    changed_.wait_for(lock, 10min, is_released);
  }
  if (is_unaware()) {
    say_once("the program replays graphs and does not ask for errors, so it is ended");
    std::_Exit(1);
  }
  ncclComm_t real = real_;
  lock.unlock();
  // Unlike an abort, this leaves the communicator valid for the program's later calls.
  const std::scoped_lock revoking(revoke_mutex_);
  if (!is_aborting_ && real != nullptr) UNISONO_REAL(ncclCommRevoke, real, NCCL_REVOKE_DEFAULT);
}

std::shared_ptr<Communicator> Companion::retire() {
  (std::scoped_lock(process.mutex), process.companions.erase(real_));
  const std::scoped_lock lock(mutex_);
  is_released_ = true;
  changed_.notify_all();
  return std::exchange(communicator_, nullptr);
}

ncclResult_t Companion::destroy() {
  await_work();
  const bool was_told = (std::scoped_lock(mutex_), is_released_ || was_polled_);
  retire().reset();  // this waits for its calls
  // After a revoke, a non-blocking communicator is busy for a while.
  await_real(real_);
  const ncclResult_t result = UNISONO_REAL(ncclCommDestroy, real_);
  const std::scoped_lock lock(mutex_);
  return failure_ && !was_told && failure_->code() != Code::aborted ? report(*failure_) : result;
}

// NCCL's own finalize knows nothing of our kernels.
ncclResult_t Companion::finalize() {
  await_work();
  const Future last = (std::scoped_lock(mutex_), is_finalizing_ = true, last_call_);
  try {
    if (is_blocking) last.wait();
  } catch (const Error& error) {
    return tell(error);
  }
  const ncclResult_t result = UNISONO_REAL(ncclCommFinalize, real_);
  return result == ncclSuccess && !last.ready() ? ncclInProgress : result;
}

// NCCL's abort is local. So the peers hear of this one only if it may cut a call short.
std::shared_ptr<Communicator> Companion::stop() {
  (std::scoped_lock(revoke_mutex_), is_aborting_ = true);
  std::shared_ptr<Communicator> own = retire();
  std::unique_lock lock(mutex_);
  const bool may_be_busy = has_graphs_ || state_of_work() == ncclInProgress;
  // On another thread, since the driver may block while a kernel waits.
  auto is_idle = std::async(std::launch::async, [last = last_call_] { return last.ready(); });
  lock.unlock();
  if (own &&
      (may_be_busy || is_idle.wait_for(100ms) != std::future_status::ready || !is_idle.get()))
    own->abort();
  await_work();
  return own;
}

}  // namespace unisono::nccl
