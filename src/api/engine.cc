// Checks each call, and runs it on the caller's thread, on a library thread or on a GPU stream.
#include "api/engine.hpp"

#include <exception>

#include <fmt/format.h>

#include "api/access.hpp"
#include "core/activity.hpp"
#include "core/backoff.hpp"
#include "core/errors.hpp"

namespace unisono::internal {
namespace {

template <class List, class B>
std::span<const B> copy_list(const List& list, std::vector<B>& storage) {
  storage.clear();
  for (size_t i = 0; i < list.size(); ++i) storage.push_back(list[i]);
  return storage;
}

struct AsyncCall {
  Call call;
  ListStorage lists = {};
  std::vector<int> targets = {};
  std::string label = {};
  std::shared_ptr<const CustomOp> custom = {};
  std::optional<Error> refusal = {};
  uint64_t ticket = 0;
};

// Resolves a Future when a batch of async transfers completes, and then deletes itself.
class AsyncTransfers final : public Completion {
 public:
  AsyncTransfers(std::shared_ptr<FutureState> state, std::atomic<size_t>& pending)
      : state_(std::move(state)), pending_(pending) {}

  void complete(std::optional<Error> error) override {
    const std::unique_ptr<AsyncTransfers> self(this);
    state_->resolve(std::move(error), source);
    --pending_;
  }

  bool is_awaited() const override { return state_->is_awaited(); }

  int source = -1;

 private:
  std::shared_ptr<FutureState> state_;
  std::atomic<size_t>& pending_;
};

std::atomic<bool> is_exiting{false};

Transfer reporting_to(const Transfer& receive, int& source) {
  const ConstBuffer out = receive.buffer();
  return Transfer::recv({const_cast<void*>(out.data()), out.count(), out.dtype()}, receive.peer(),
                        receive.tag(), &source);
}

Error lack_of_streams(std::string_view what = "on(stream)") {
  return {
      Code::unsupported,
      fmt::format("{} needs a GPU backend. Set Options::backend to cuda, nccl or nvshmem", what)};
}

}  // namespace

void ListStorage::reserve(size_t ranks) {
  in_.reserve(ranks);
  out_.reserve(ranks);
}

void ListStorage::adopt(Call& call, const Lists& lists) {
  if (lists.in != nullptr) call.in.list = copy_list(*lists.in, in_);
  if (lists.out != nullptr) call.out.list = copy_list(*lists.out, out_);
}

Engine::Engine(std::unique_ptr<Backend> backend, const Options& options)
    : backend_(std::move(backend)),
      options_(options),
      checker_(backend_->rank(), backend_->size()),
      context_(std::make_shared<FutureContext>(backend_.get(), options)) {
  lists_.reserve(backend_->size());
}

Engine::~Engine() { context_->close(); }

template <class Prepare, class Run>
void Engine::check_and_run(Call& call, const Prepare& prepare, const Run& run) {
  const std::optional<Error> refusal = caught([&] {
    prepare();
    if (call.refusal != nullptr) throw Error(*call.refusal);
    checker_.check(call);
  });
  if (refusal) [[unlikely]] {
    Call refused(call.collective);
    refused.timeout = call.timeout > Millis(0) ? call.timeout : options_.timeout;
    refused.refusal = &*refusal;
    run(refused);
  } else {
    run(call);
  }
}

Future Engine::submit(Call& call, const Executor& executor, const Lists& lists) {
  call.timeout = Access::timeout(executor, options_);
  call.label = Access::label(executor);
  const std::shared_ptr<const CustomOp> custom = find_custom_op(call.op);
  call.custom = custom.get();
  if (Access::has_stream(executor)) return submit_on_stream(call, executor, lists);
  if (Access::is_async(executor, options_)) return submit_async(call, lists, custom);
  in_turn([&] {
    check_and_run(
        call,
        [&] {
          if (lists.in != nullptr || lists.out != nullptr) lists_.adopt(call, lists);
        },
        [&](const Call& checked) { backend_->run(checked); });
  });
  return {};
}

void Engine::make_plan_and_run(Plan& plan, Collective collective, const ConstBuffer& in,
                               const Buffer& out, Op op, int root, Millis timeout) {
  Call call(collective, in, out, op, root);
  call.timeout = timeout;
  const std::shared_ptr<const CustomOp> custom = find_custom_op(op);
  call.custom = custom.get();
  check_and_run(
      call, [] {},
      [&](const Call& checked) {
        if (checked.refusal != nullptr || custom) return backend_->run(checked);
        plan.adopt({collective, in, out, op, root}, checked, in.data(), out.data());
        backend_->prepare(plan);
        plan.run(*backend_, plan, in.data(), out.data());
      });
}

Future Engine::refuse(Collective collective, const std::string& why, const Executor& executor) {
  const Error cause(Code::invalid_argument, why);
  Call call(collective);
  call.refusal = &cause;
  return submit(call, executor);
}

Future Engine::submit_async(const Call& call, const Lists& lists,
                            std::shared_ptr<const CustomOp> custom) {
  const auto pending = std::make_shared<AsyncCall>(call);
  pending->custom = std::move(custom);
  pending->refusal = caught([&] {
    if (call.refusal != nullptr) throw Error(*call.refusal);
    pending->lists.adopt(pending->call, lists);
    pending->targets.assign(call.targets.begin(), call.targets.end());
    pending->call.targets = pending->targets;
    pending->call.label = pending->label = call.label;
  });
  const auto state = std::make_shared<FutureState>(context_, CallTraits{call.shape().name});
  Future future = Access::future(future_handle(state));

  // The lock makes the thread's tasks queue in the order of their tickets. The ticket is taken
  // after post(), which may throw, because an unused ticket would block every later call.
  const std::scoped_lock lock(async_mutex_);
  collectives_.post([this, pending, state] {
    const uint64_t ticket = (std::scoped_lock(async_mutex_), pending->ticket);
    with_ticket(ticket, [&] {
      state->resolve(caught([&] {
        check_and_run(
            pending->call,
            [&] {
              if (pending->refusal) throw Error(*pending->refusal);
            },
            [&](const Call& checked) { backend_->run(checked); });
      }));
    });
  });
  pending->ticket = turns_.take_ticket();
  return future;
}

void Engine::check_transfers(std::span<const Transfer> transfers, const Executor& executor) {
  check(name_batch(transfers), [&](Checker& checker) {
    if (!Access::label(executor).empty())
      reject("only a collective takes a label. Tell sends and receives apart by their tags");
    checker.check(transfers, Access::timeout(executor, options_));
  });
}

// With a `source`, `transfers` must be a single receive, whose sender is written there.
void Engine::post(std::span<const Transfer> transfers, const Executor& executor, int* source,
                  Completion& completion) {
  // Only the call itself can ask to be standing, and not Options::timeout.
  const Millis timeout =
      Access::is_standing(executor)
          ? no_timeout
          : std::min(Access::timeout(executor, options_), no_timeout - Millis(1));
  if (source == nullptr) return backend_->transfers().post(transfers, timeout, completion);
  const Transfer receive = reporting_to(transfers[0], *source);
  backend_->transfers().post({&receive, 1}, timeout, completion);
}

Future Engine::submit(std::span<const Transfer> transfers, const Executor& executor,
                      bool reports_source) {
  if (Access::has_stream(executor))
    return submit_on_stream(transfers, executor, reports_source ? transfers[0].peer() : -1);
  if (Access::is_async(executor, options_))
    return submit_async(transfers, executor, reports_source);

  check_transfers(transfers, executor);
  if (transfers.size() == 1 && backend_->transfers().complete_at_once(transfers[0]))
    return Access::future(nullptr, reports_source ? transfers[0].peer() : -1);
  int source = -1;
  BlockingTransfers blocking;
  post(transfers, executor, reports_source ? &source : nullptr, blocking);
  backend_->transfers().progress([&] { return blocking.done(); });
  if (blocking.error()) throw Error(*blocking.error());
  return Access::future(nullptr, source);
}

Future Engine::submit_async(std::span<const Transfer> transfers, const Executor& executor,
                            bool reports_source) {
  // Exit handlers run in reverse, so this one runs before a static Communicator is destroyed.
  std::call_once(watches_exit_, [] { std::ignore = std::atexit([] { is_exiting = true; }); });
  transfers_.start();
  const auto state = std::make_shared<FutureState>(
      context_, CallTraits{.name = name_batch(transfers),
                           .only_receives = std::ranges::none_of(transfers, &Transfer::is_send),
                           .is_standing = Access::is_standing(executor)});
  Future future = Access::future(future_handle(state));

  bool is_sent = false;
  caught([&] {
    if (transfers.size() != 1 || !transfers[0].is_send()) return;
    check_transfers(transfers, executor);
    is_sent = backend_->transfers().complete_at_once(transfers[0]);
  });
  if (is_sent) return state->resolve(std::nullopt), future;

  // One task drives all batches, for as long as any is pending.
  auto* const batch = new AsyncTransfers(state, async_batches_);
  state->set_batch(batch);
  auto error = caught([&] {
    if (async_batches_++ == 0) {
      transfers_.post([this] {
        WaitTimer::is_background = true;
        backend_->transfers().progress([&] { return async_batches_ == 0; });
      });
    }
    check_transfers(transfers, executor);
    post(transfers, executor, reports_source ? &batch->source : nullptr, *batch);
  });
  if (error) batch->complete(std::move(error));
  return future;
}

Future Engine::enqueue(std::string_view name, const Executor& executor, int source,
                       FunctionRef<void(Streams*, Streams::Done)> body) {
  const auto state =
      std::make_shared<FutureState>(context_, CallTraits{.name = name, .is_on_stream = true});
  Future future = Access::future(future_handle(state));
  auto error = caught([&] {
    body(used_streams_ = backend_->streams(), [state, source](std::optional<Error> result) {
      state->resolve(std::move(result), source);
    });
  });
  if (!error) return future;
  const bool throws = !Access::is_async(executor, options_);
  state->resolve(throws ? std::nullopt : error);
  if (throws) throw Error(*error);
  return future;
}

Future Engine::submit_on_stream(Call& call, const Executor& executor, const Lists& lists) {
  return enqueue(call.shape().name, executor, -1, [&](Streams* streams, Streams::Done done) {
    const auto prepare = [&] {
      if (streams == nullptr) throw lack_of_streams();
      if (call.custom != nullptr)
        throw Error(Code::unsupported, "a reduction of your own runs only on host memory");
      lists_.adopt(call, lists);
    };
    const auto run = [&](const Call& checked) {
      if (streams == nullptr) return backend_->run(checked);
      streams->enqueue(checked, Access::stream(executor), std::move(done));
    };
    in_turn([&] { check_and_run(call, prepare, run); });
  });
}

Future Engine::submit_on_stream(std::span<const Transfer> transfers, const Executor& executor,
                                int source) {
  const std::string_view name = name_batch(transfers);
  return enqueue(name, executor, source, [&](Streams* streams, Streams::Done done) {
    if (streams == nullptr) throw blame(name, backend_->rank(), lack_of_streams());
    if (const auto cause = caught([&] { check_transfers(transfers, executor); }))
      backend_->health().fail(*cause);
    streams->enqueue(transfers, when(executor), std::move(done));
  });
}

SymmetricBuffer Engine::allocate(size_t count, DType dtype, bool on_device) {
  auto allocation = in_turn([&] {
    Streams* streams = on_device ? backend_->streams() : nullptr;
    const auto refusal = caught([&] {
      if (on_device && streams == nullptr) throw lack_of_streams("allocate_on_device");
      check_array(count, dtype);
    });
    const Error* cause = refusal ? &*refusal : nullptr;
    return streams != nullptr ? streams->allocate(count, dtype, cause)
                              : backend_->one_sided().allocate(count, dtype, cause);
  });
  const Buffer copy(allocation->copy_of(backend_->rank()), count, dtype);
  return Access::symmetric(std::move(allocation), copy);
}

When Engine::when(const Executor& executor) const {
  return {Access::stream(executor), Access::timeout(executor, options_)};
}

OneSided& Engine::one_sided(std::string_view call, const Executor& executor) const {
  OneSided& memory = backend_->one_sided();
  if (memory.is_on_device() == Access::has_stream(executor)) return memory;
  throw blame(call, backend_->rank(),
              {Code::unsupported,
               memory.is_on_device() ? "this backend's arrays are device memory, so pass on(stream)"
                                     : "this backend's one-sided calls are for host memory. Only "
                                       "nvshmem has them on a stream"});
}

std::unique_ptr<Engine> Engine::shrink(std::vector<int> gone, Options options) {
  const int rank = backend_->rank();
  for (const int named : gone) {
    if (named >= 0 && named < backend_->size() && named != rank) continue;
    throw Error(
        Code::invalid_argument,
        named == rank
            ? fmt::format("shrink: rank {} named itself as gone. Only the ranks that go on "
                          "call it",
                          rank)
            : fmt::format("shrink: rank {} named rank {} as gone, but the ranks are 0 to {}", rank,
                          named, backend_->size() - 1),
        {rank});
  }
  std::ranges::sort(gone);
  gone.erase(std::unique(gone.begin(), gone.end()), gone.end());

  if (has_shrunk_.exchange(true))
    reject("shrink: rank {} has called it on this communicator before", rank);
  if (const std::optional<Error> loss = backend_->health().check()) backend_->health().fail(*loss);
  abort("called shrink()");
  ShrinkResult next = in_turn([&] { return backend_->shrink(gone, options); });
  auto engine = std::make_unique<Engine>(std::move(next.backend), options);
  engine->parent_ranks_ = std::move(next.parent_ranks);
  return engine;
}

void Engine::abort(std::string_view how) {
  const int rank = backend_->rank();
  backend_->health().fail({Code::aborted, fmt::format("rank {} {}", rank, how), {rank}});
}

// A pending receive may never be matched. The other ranks must not wait for this one meanwhile, and
// neither must the end of the process.
void Engine::wait_for_calls() {
  constexpr Millis kAnnounceAfter{100};
  constexpr Millis kTimeAtExit{1000};
  Deadline only_receives(kAnnounceAfter);
  for (Backoff backoff; context_->unresolved != 0; backoff.pause()) {
    context_->poll_interrupt();
    if (context_->unresolved != context_->unresolved_receives) only_receives.restart();
    if (!only_receives.expired()) continue;
    const int rank = backend_->rank();
    const bool cancels_all = is_exiting && only_receives.elapsed() >= kTimeAtExit;
    context_->cancels_receives = cancels_all;
    backend_->transfers().cancel_receives(
        {Code::aborted, fmt::format("recv: rank {} destroyed its communicator", rank), {rank}},
        !cancels_all);
    // A callback may still make calls of any kind.
    if (context_->unfinished_callbacks == 0 &&
        context_->unresolved == context_->unresolved_receives)
      backend_->health().announce_closing();
  }
}

void Engine::drain() {
  if (std::uncaught_exceptions() > 0 && context_->unresolved > 0) {
    abort("met an exception while it had async calls pending");
  }
  // A callback may start more calls, which may have callbacks too, so repeat until nothing new has
  // run.
  const auto drain_all = [&] {
    wait_for_calls();
    if (Streams* streams = used_streams_) streams->drain();
    const uint64_t calls = collectives_.drain() + transfers_.drain();
    return calls + context_->callbacks().drain();
  };
  for (uint64_t before = 0, now = drain_all(); now != before; now = drain_all()) before = now;
}

}  // namespace unisono::internal
