// A process group's communicator: how it is formed, how calls start on it, and how it ends.
#pragma once

#include <unistd.h>

#include <memory>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "hazards.hpp"
#include "work.hpp"

namespace unisono::pytorch {

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(std::string_view key, std::string_view value,
           std::chrono::milliseconds /*timeout*/) override {
    store_->set(std::string(key), std::vector<uint8_t>(value.begin(), value.end()));
  }

  // Returns at once, because PyTorch's own wait would log each of our short time-outs.
  std::optional<std::string> get(std::string_view key,
                                 std::chrono::milliseconds /*timeout*/) override {
    if (!store_->check({std::string(key)})) return std::nullopt;
    const std::vector<uint8_t> value = store_->get(std::string(key));
    return std::string(value.begin(), value.end());
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

inline constexpr auto kUnbounded = std::chrono::milliseconds::max();

// One operation that PyTorch has asked for, which may take several calls on the communicator.
struct Request {
  template <class Options>
  Request(c10d::OpType kind, const char* name, const Options& options)
      : type(kind), title(name), is_async(options.asyncOp), timeout(options.timeout) {}
  Request(c10d::OpType kind, const char* name) : type(kind), title(name) {}

  c10d::OpType type;
  const char* title;
  bool is_async = true;
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  size_t calls = 1;
  bool must_block = false;
};

// Thread-safe.
class Session {
 public:
  Session(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
          std::chrono::milliseconds timeout)
      : timeout_(timeout) {
    const python::WithoutGil released;
    try {
      comm_ = std::make_shared<Communicator>(
          connect(std::make_shared<TorchStore>(store), rank, size,
                  {.timeout = timeout, .interrupted = &python::Signals::poll_ctrl_c}));
    } catch (const Error& error) {
      answer_signals();
      std::rethrow_exception(to_torch(error));
    }
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { close(); }

  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  std::chrono::milliseconds timeout() const { return timeout_; }

  std::shared_ptr<Communicator> communicator() {
    const std::scoped_lock lock(mutex_);
    return comm_;
  }

  // Starts `request.calls` calls, each by `body(comm, staging, executor, index)`. A collective
  // makes all its calls even if one fails, so that the ranks' sequences of calls still match.
  template <class Body>
  c10::intrusive_ptr<Work> run(const Request& request, const std::vector<at::Tensor>& inputs,
                               std::vector<at::Tensor> outputs, const Body& body) {
    const std::shared_ptr<Communicator> comm = communicator();
    TORCH_CHECK_WITH(DistBackendError, comm, "unisono: this process group has been destroyed");
    python::Signals::refuse_in_handler();
    auto work = c10::make_intrusive<Work>(comm->rank(), request.type, request.title, inputs,
                                          std::move(outputs));
    const bool is_transfer = c10d::isP2POp(request.type);
    // Collectives issued from a callback block. Callbacks run one at a time, so a DDP hook that
    // waited there for the callback of a later collective would deadlock.
    const bool is_async =
        is_transfer || (request.is_async && !request.must_block && !Work::in_callback());
    const Executor executor =
        (is_async ? async : Executor())
            .with_timeout(std::max(request.timeout.count() >= 0 ? request.timeout : timeout(),
                                   std::chrono::milliseconds(1)));
    if (!is_transfer) hazards_.await(inputs, work->result());
    const c10::AutoGradMode no_grad(false);
    for (size_t index = 0; index < request.calls; ++index) {
      try {
        try {
          work->add(body(*comm, work->staging(), executor, index));
        } catch (const c10::Error& error) {
          if (is_transfer) throw;
          work->add(
              comm->refuse({Code::invalid_argument, error.what_without_backtrace()}, executor));
        }
      } catch (const Error& error) {
        work->add(error);
      }
    }
    if (is_async) {
      track(work);
      if (!is_transfer) hazards_.add(work, inputs);
    } else {
      work->complete();
    }
    answer_signals();
    // Not every caller of a blocking collective looks at its Work.
    if (!request.is_async) work->wait(kNoTimeout);
    return work;
  }

  void track(const c10::intrusive_ptr<Work>& work) {
    const c10d::OpType type = work->retrieveOpType();
    const bool receives = type == c10d::OpType::RECV || type == c10d::OpType::RECVANYSOURCE;
    ++(receives ? pending_->receives : pending_->others);
    Work::start(work, [pending = pending_, receives] {
      --(receives ? pending->receives : pending->others);
    });
  }

  // Waits for the pending calls, which their time-outs bound. Aborts the communicator once the wait
  // has lasted `grace`, or once only receives have been pending for `grace_for_receives`.
  void drain(std::chrono::milliseconds grace, std::chrono::milliseconds grace_for_receives) {
    using namespace std::chrono_literals;
    const std::shared_ptr<Communicator> comm = communicator();
    if (!comm || owner_ != getpid() || Work::in_callback()) return;
    const python::WithoutGil released;
    for (auto waited = 0ms, idle = 0ms; pending_->others + pending_->receives != 0; ++waited) {
      idle = pending_->others != 0 ? 0ms : idle + 1ms;
      if (waited >= grace || idle > grace_for_receives || python::Signals::poll_ctrl_c())
        comm->abort();
      std::this_thread::sleep_for(1ms);
    }
    python::Signals::defer();
  }

  // A receive that is still unmatched a second after the other calls have ended is taken to be
  // abandoned, and is aborted.
  void close() {
    drain(kUnbounded, std::chrono::seconds(1));
    const python::WithoutGil released;
    const auto last = (std::scoped_lock(mutex_), std::move(comm_));
  }

 private:
  struct Counts {
    std::atomic<int> receives{0};
    std::atomic<int> others{0};
  };

  std::mutex mutex_;
  std::shared_ptr<Communicator> comm_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::shared_ptr<Counts> pending_ = std::make_shared<Counts>();
  Hazards hazards_;
  pid_t owner_ = getpid();
};

}  // namespace unisono::pytorch
