// A process group's communicator: how it is formed, how calls start on it, and how it ends.
#pragma once

#include <c10/util/SmallVector.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "output_pool.hpp"
#include "threads.hpp"
#include "work.hpp"

namespace unisono::pytorch {

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(std::string_view key, std::string_view value,
           std::chrono::milliseconds /*timeout*/) override {
    store_->set(std::string(key), std::vector<uint8_t>(value.begin(), value.end()));
  }

  std::optional<std::string> get(std::string_view key, std::chrono::milliseconds timeout) override {
    if (!has(std::string(key), timeout)) return std::nullopt;
    const std::vector<uint8_t> value = store_->get(std::string(key));
    return std::string(value.begin(), value.end());
  }

 private:
  // Prefers check(), because PyTorch's own stores would log each time-out of a wait(). But Gloo
  // never calls check(), so a store that is written in Python may lack it.
  bool has(const std::string& key, std::chrono::milliseconds timeout) {
    try {
      return store_->check({key});
    } catch (const c10::DistError&) {
      throw;
    } catch (const std::exception& error) {
      return !is_interrupt(error) && appears(key, timeout);
    }
  }

  // A store says that a wait has timed out by raising, with no particular type.
  bool appears(const std::string& key, std::chrono::milliseconds timeout) {
    try {
      store_->wait({key}, timeout);
      return true;
    } catch (const std::exception& error) {
      is_interrupt(error);
      return false;
    }
  }

  // Whether the store's Python code was ended by Ctrl-C or the like. If so, set-up is interrupted.
  static bool is_interrupt(const std::exception& error) {
    const auto* raised = dynamic_cast<const pybind11::error_already_set*>(&error);
    if (raised == nullptr) return false;
    const pybind11::gil_scoped_acquire gil;
    if (raised->matches(PyExc_Exception)) return false;
    PyErr_SetObject(raised->type().ptr(), raised->value().ptr());
    python::Signals::keep_current();
    return true;
  }

  c10::intrusive_ptr<c10d::Store> store_;
};

// One of the calls of a Request.
struct Call {
  Communicator& comm;
  Staging& staging;
  Executor executor;
  const std::vector<at::Tensor>& inputs;
  const std::vector<at::Tensor>& outputs;
  size_t index = 0;
};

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
  std::function<void(const Call&)> compare;  // collectives that come first: see lists.hpp
  bool takes_aliases = false;                // as in Staging::start_call
};

// Thread-safe.
class Session {
  using Millis = std::chrono::milliseconds;
  using Tensors = std::vector<at::Tensor>;

 public:
  // The session has no communicator until form().
  Session(const char* name, Millis timeout) : backend_name(name) { group_->timeout = timeout; }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { close(); }

  const char* const backend_name;

  Group& group() const { return *group_; }

  // Replaces the communicator with what `make` returns, given `options` as completed here. Calls
  // that are pending on the old one fail.
  void form(Options options, const std::function<Communicator(const Options&)>& make) {
    options.interrupted = [also = std::move(options.interrupted)] {
      return python::Signals::poll_ctrl_c() || (also && also());
    };
    options.keep_waiting = [weak = std::weak_ptr(group_)] {
      const std::shared_ptr<Group> group = weak.lock();
      return group && group->timed_waits != 0;
    };
    if (at::get_num_threads() > 1) options.parallel_for = lend_threads;
    drain(Millis(0), Millis(0));
    blocking("", [&] {
      group_->exchange_communicator(nullptr);
      const auto comm = std::make_shared<Communicator>(make(options));
      rank_ = comm->rank();
      group_->exchange_communicator(comm);
    });
  }

  std::shared_ptr<Communicator> usable_communicator() const {
    std::shared_ptr<Communicator> comm = group_->communicator();
    TORCH_CHECK_WITH(DistBackendError, comm,
                     "unisono: this process group has been destroyed, or is yet to be configured");
    python::Signals::refuse_in_handler();
    std::ignore = comm->rank();  // throws in a forked child, which lacks the queue's threads
    return comm;
  }

  c10::intrusive_ptr<Work> make_work(const Request& request, const Tensors& inputs,
                                     Tensors outputs) const {
    // For the profiler, such as "unisono:all_reduce".
    c10::SmallVector<char, 32> title;
    for (const std::string_view part :
         {backend_name, ":", request.title != nullptr ? request.title : ""})
      title.append(part.begin(), part.end());
    title.push_back(0);
    return c10::make_intrusive<Work>(group_, rank_, request.type,
                                     request.title != nullptr ? title.data() : nullptr, inputs,
                                     std::move(outputs));
  }

  // Runs or queues a collective, whose calls `body(call)` makes. A queued `body` must own all that
  // it refers to.
  template <class Body>
  c10::intrusive_ptr<Work> collective(const Request& request, const Tensors& inputs,
                                      Tensors outputs, Body body) {
    std::shared_ptr<Communicator> comm = usable_communicator();
    auto work = make_work(request, inputs, std::move(outputs));
    take_place();
    // A collective in a callback always blocks. If it were queued, a callback that waited for it
    // would wait for itself.
    if (request.is_async && !Context::current().in_callback)
      return enqueue(comm, request, inputs, work, std::move(body)), work;
    if (const python::WithoutGil released; group_->may_run_here()) {
      const auto run = [&] {
        execute(*group_, *comm, request, inputs, work->outputs(), *work, body);
      };
      comm->submit(std::cref(run));
    } else {
      enqueue(comm, request, inputs, work, std::move(body));
      work->await_end(kNoTimeout);
    }
    answer_signals();
    // Not every caller of a blocking collective looks at its Work.
    if (!request.is_async) work->wait(kNoTimeout);
    return work;
  }

  // For a collective that the user is about to make on the communicator itself. One that blocks
  // first waits here for any callbacks, since only this wait has a time-out for them.
  void admit_direct_collective(bool blocks) {
    const std::shared_ptr<Communicator> comm = group_->communicator();
    if (!comm || owner_ != getpid()) return;
    take_place();
    if (!blocks || group_->may_run_here()) return;
    const Request nothing(c10d::OpType::UNKNOWN, nullptr);
    const auto work = make_work(nothing, {}, {});
    enqueue(comm, nothing, {}, work, [](const Call& /*call*/) {});
    work->await_end(kNoTimeout);
    if (work->exception()) throw Error(comm->health().error.value());
  }

  // A blocking sum into a new tensor, without the cost of a Work.
  at::Tensor sum_of(const at::Tensor& tensor) {
    const std::shared_ptr<Communicator> comm = usable_communicator();
    const Executor executor = with_timeout(std::max(group_->timeout.load(), Millis(1)));
    Staging staging;
    at::Tensor sum;
    blocking("", [&] {
      const PlainOperators plain;
      admit_direct_collective(/*blocks=*/true);
      make_or_refuse({c10d::OpType::ALLREDUCE, nullptr}, {*comm, staging, executor, {tensor}, {}},
                     [&](const Call& /*call*/) {
                       sum = outputs_.like(tensor);
                       const Buffer out = staging.out(sum);
                       comm->all_reduce(staging.in(tensor), out,
                                        executor.with_shape(tensor.sizes()));
                     });
    });
    return sum;
  }

  // One step of a monitored barrier.
  void exchange(std::span<const Transfer> transfers, Millis timeout) const {
    const std::shared_ptr<Communicator> comm = usable_communicator();
    blocking("monitored_barrier: ",
             [&] { comm->group(transfers, with_timeout(std::max(timeout, Millis(1)))); });
  }

  // Starts the send or receive that `body(call)` makes.
  template <class Body>
  c10::intrusive_ptr<Work> transfer(const Request& request, const Tensors& tensors,
                                    const Body& body) {
    const std::shared_ptr<Communicator> comm = usable_communicator();
    check_readable(only(tensors));
    auto work = make_work(request, tensors, tensors);
    const PlainOperators plain;
    Work::follow_transfer(
        work, body(Call{*comm, work->staging(), async.with_timeout(no_timeout), tensors, tensors}));
    return work;
  }

  // Waits for the pending calls, and aborts the communicator once that has lasted `grace`. After
  // the collectives, sends get the group's time-out. Receives that are left after
  // `grace_for_receives` stay pending.
  void drain(Millis grace, Millis grace_for_receives) {
    using namespace std::chrono_literals;
    const std::shared_ptr<Communicator> comm = group_->communicator();
    if (!comm || owner_ != getpid() || Context::current().in_callback) return;
    const python::WithoutGil released;
    Work::watch_transfers(*group_);
    Millis only_transfers{0};
    Millis only_receives{0};
    Millis in_callbacks{0};
    // After an abort, only a user's callback can still be running, and it may never return.
    constexpr Millis kTimeForCallbacks{5000};
    Millis since_abort{0};
    for (Millis waited{0};; ++waited) {
      const bool has_collectives = group_->queued != 0;
      const bool has_others = has_collectives || group_->pending_sends != 0;
      if (!has_others && group_->pending_receives == 0) break;
      only_transfers = has_collectives ? 0ms : only_transfers + 1ms;
      in_callbacks = group_->is_held_by_callback() ? in_callbacks + 1ms : 0ms;
      only_receives = has_others ? 0ms : only_receives + 1ms;
      if (only_receives > grace_for_receives) break;
      if (waited >= grace || only_transfers > group_->timeout.load() ||
          python::Signals::poll_ctrl_c() || in_callbacks > group_->timeout.load()) {
        comm->abort();
        Work::fail_unstarted(
            *group_, {Code::aborted, c10::str("rank ", rank_.load(), " called abort()"), {rank_}});
        if (++since_abort > kTimeForCallbacks) break;
      }
      std::this_thread::sleep_for(1ms);
    }
    python::Signals::defer();
  }

  // A receive that is still unmatched a second after the other calls have ended is taken to be
  // abandoned. Destroying the communicator cancels it.
  void close(Millis grace_for_receives = std::chrono::seconds(1)) {
    drain(no_timeout, grace_for_receives);
    const python::WithoutGil released;
    if (owner_ == getpid()) Work::watch_transfers(*group_);
    group_->exchange_communicator(nullptr);
  }

 private:
  // Runs `body` without the GIL. A signal handler's exception wins over its error.
  template <class Body>
  static void blocking(const char* prefix, const Body& body) {
    try {
      const python::WithoutGil released;
      body();
    } catch (const Error& error) {
      answer_signals();
      std::rethrow_exception(to_torch({error.code(), c10::str(prefix, error.what())}));
    }
    answer_signals();
  }

  // Notes a new collective. If it is a callback's, and its place in the order depends on timing,
  // this fails the group.
  void take_place() const {
    const Context& context = Context::current();
    if (!context.in_callback) {
      group_->last_issued = ++Context::issued;
      if (const auto earlier = group_->pending.newest())
        Work::of(earlier).overtake(group_->last_issued);
      return;
    }
    const bool is_own = context.turn == group_.get();
    if (context.turn == nullptr ||
        (is_own ? !context.is_late()
                : group_->last_issued.exchange(context.number) <= context.number))
      return;
    group_->abort(
        {Code::mismatch,
         c10::str("a callback on rank ", rank_.load(), " makes a collective, but ",
                  is_own ? "was attached after a later one. Attach it before the next call"
                         : "on another group, which has been given later ones. Wait for the "
                           "callback before you use that group again",
                  ", or the ranks' orders may differ"),
         {rank_}});
  }

  // A collective keeps its turn until its callbacks have returned, and their collectives run within
  // that turn. So they have the same place on all ranks, whatever the main thread issues meanwhile.
  template <class Body>
  void enqueue(const std::shared_ptr<Communicator>& comm, const Request& request,
               const Tensors& inputs, const c10::intrusive_ptr<Work>& work, Body body) {
    auto run = [comm, request, work, body = std::move(body), in = as_they_are(inputs),
                out = as_they_are(work->outputs())](Group& group) {
      if (work->start()) execute(group, *comm, request, in, out, *work, body);
      group.pending.remove(work.get());
    };
    group_->pending.add(work);
    ++group_->queued;
    auto task = [group = group_, run = std::optional(std::move(run)),
                 number = group_->last_issued.load()]() mutable {
      const ContextScope context;
      Context::current() = {
          .turn = group.get(), .number = number, .is_waiting = context->is_waiting};
      run.value()(*group);
      // Before a drain can end, because freeing its tensors may need the interpreter.
      run.reset();
      --group->queued;
    };
    try {
      work->follow_collective(comm->submit(std::move(task), async));
    } catch (const Error&) {
      group_->pending.remove(work.get());
      --group_->queued;
      throw;
    }
  }

  // Copies the tensors' descriptions, so that a queued call is not affected by `tensor.data =
  // other`. A sparse result needs the tensor itself.
  static Tensors as_they_are(Tensors tensors) {
    for (at::Tensor& tensor : tensors) {
      if (tensor.defined() && tensor.has_storage() && !tensor.is_nested())
        tensor = tensor.tensor_data();
    }
    return tensors;
  }

  // Makes the request's calls, and completes `work`. All ranks stop at the same error, so their
  // sequences of calls still match.
  template <class Body>
  static void execute(Group& group, Communicator& comm, const Request& request,
                      const Tensors& inputs, const Tensors& outputs, Work& work,
                      const Body& body) noexcept {
    const Millis timeout = request.timeout.count() >= 0 ? request.timeout : group.timeout.load();
    Call call{comm, work.staging(), with_timeout(std::max(timeout, Millis(1))), inputs, outputs};
    std::exception_ptr failure;
    try {
      const Counted running(group.running);
      const PlainOperators plain;
      if (request.compare != nullptr) make_or_refuse(request, call, request.compare);
      for (; call.index < request.calls; ++call.index) make_or_refuse(request, call, body);
    } catch (const Error& error) {
      // Out of memory, say. A retry would reduce the earlier tensors twice.
      if (call.index != 0) comm.abort(error);
      failure = to_torch(error);
    }
    work.complete(failure);
  }

  template <class Body>
  static void make_or_refuse(const Request& request, const Call& call, const Body& body) {
    try {
      if (request.type != c10d::OpType::_ALLREDUCE_SPARSE)
        call.staging.start_call(call.inputs, call.outputs, request.takes_aliases);
      body(call);
    } catch (const Error&) {
      throw;
    } catch (const c10::Error& error) {
      call.comm.refuse({Code::invalid_argument, error.what_without_backtrace()}, call.executor);
    } catch (const std::exception& error) {
      call.comm.refuse({Code::system, error.what()}, call.executor);
    }
  }

  std::atomic<int> rank_{0};
  std::shared_ptr<Group> group_ = std::make_shared<Group>();
  OutputPool outputs_;
  pid_t owner_ = getpid();
};

}  // namespace unisono::pytorch
