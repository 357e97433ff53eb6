// Runs each call at once, makes a Request of it, or enqueues it on a GPU stream.
#include "api/engine.hpp"

#include <exception>

#include <fmt/format.h>

#include "api/access.hpp"
#include "core/errors.hpp"
#include "cuda/platform.hpp"

namespace unisono::internal {
namespace {

Transfer reporting_to(const Transfer& receive, int& source) {
  const ConstBuffer given = receive.buffer();
  const Buffer out(const_cast<void*>(given.data()), given.count(), given.dtype());
  return receive.count() != nullptr
             ? Transfer::recv_up_to(out, *receive.count(), receive.peer(), receive.tag(), &source)
             : Transfer::recv(out, receive.peer(), receive.tag(), &source);
}

Error lack_of_streams(std::string_view what = "on(stream)") {
  return {
      Code::unsupported,
      fmt::format("{} needs a GPU backend. Set Options::backend to cuda, nccl or nvshmem", what)};
}

}  // namespace

Engine::Engine(std::unique_ptr<Backend> backend, const Options& options)
    : backend_(std::move(backend)),
      options_(options),
      runner_(*backend_, options.timeout),
      queue_(Queue::open(runner_, options)) {}

Future Engine::submit(Call& call, const Executor& executor, const Lists& lists) {
  call.timeout = Access::timeout(executor, options_);
  call.label = Access::label(executor);
  call.dimensions = Access::dimensions(executor);
  std::shared_ptr<const CustomOp> custom = find_custom_op(call.op);
  call.custom = custom.get();
  if (Access::has_stream(executor)) return submit_on_stream(call, executor, lists);
  if (!Access::is_async(executor, options_))
    return in_turn([&] { runner_.run(call, lists); }), Future();

  const bool has_plan = lists.in == nullptr && lists.out == nullptr && call.label.empty() &&
                        call.dimensions.size() < 2 && !custom && call.refusal == nullptr &&
                        call.collective != Collective::permute;
  Request& request =
      queue_.make(has_plan ? Request::Kind::planned : Request::Kind::collective, call.shape().name);
  if (has_plan) {
    request.call = call;
  } else {
    request.adopt(call, lists);
    request.custom = std::move(custom);
  }
  queue_.push(request);
  return Access::future(&request);
}

Future Engine::submit(std::function<void()> task, const Executor& executor) {
  if (!task) reject("submit: the task is empty");
  if (Access::has_stream(executor)) reject("submit: a task runs on the host, and takes no stream");
  if (!Access::is_async(executor, options_)) return queue_.run_in_turn(std::move(task)), Future();
  Request& request = queue_.make(Request::Kind::task, "task");
  request.task = std::move(task);
  queue_.push(request);
  return Access::future(&request);
}

Future Engine::refuse(Collective collective, const std::string& why, const Executor& executor) {
  const Error cause(Code::invalid_argument, why);
  Call call(collective);
  call.refusal = &cause;
  return submit(call, executor);
}

void Engine::check_transfers(std::span<const Transfer> transfers, const Executor& executor) {
  check(name_batch(transfers), [&](Checker& checker) {
    if (!Access::label(executor).empty())
      reject("only a collective takes a label. Tell sends and receives apart by their tags");
    checker.check(transfers, Access::timeout(executor, options_));
  });
}

// Only the call itself can ask to be standing, and not Options::timeout.
Millis Engine::timeout_of_transfers(const Executor& executor) const {
  return Access::is_standing(executor)
             ? no_timeout
             : std::min(Access::timeout(executor, options_), no_timeout - Millis(1));
}

Future Engine::submit(std::span<const Transfer> transfers, const Executor& executor,
                      bool reports_source) {
  const int peer = reports_source ? transfers[0].peer() : -1;
  if (Access::has_stream(executor)) return submit_on_stream(transfers, executor, peer);
  if (Access::is_async(executor, options_)) return start(transfers, executor, reports_source);
  check_transfers(transfers, executor);
  int source = -1;
  if (reports_source) {
    const Transfer receive = reporting_to(transfers[0], source);
    finish({&receive, 1}, executor);
  } else {
    finish(transfers, executor);
  }
  return Access::future(nullptr, source);
}

// One or two transfers try the short cut, a send first. What is left is posted.
void Engine::finish(std::span<const Transfer> transfers, const Executor& executor) {
  Transfers& mailbox = backend_->transfers();
  const Transfer* next = transfers.data();
  const Transfer* last = next + 1;
  if (transfers.size() != 1 || !next->is_send()) queue_.post_deferred();
  if (transfers.size() == 2 && last->is_send() && !next->is_send()) std::swap(next, last);
  if (transfers.size() == 2 && mailbox.complete_at_once(*next)) transfers = {last, 1};
  if (transfers.size() == 1 && mailbox.complete_at_once(transfers[0])) return;

  queue_.post_deferred();
  BlockingTransfers blocking;
  mailbox.post(transfers, timeout_of_transfers(executor), blocking);
  mailbox.progress([&] { return blocking.done(); }, [] {});
  if (blocking.error()) throw Error(*blocking.error());
}

// All async sends that end at once share one request, which ties their callbacks to this queue.
const Future& Engine::sent() {
  std::call_once(makes_sent_, [&] {
    Request& request = queue_.make(Request::Kind::transfers, "send");
    sent_ = Access::future(&request);
    request.receive.reset();
    queue_.watch_transfers(request);
    request.complete(std::nullopt);
  });
  return sent_;
}

Future Engine::start(std::span<const Transfer> transfers, const Executor& executor,
                     bool reports_source) {
  Transfers& mailbox = backend_->transfers();
  const bool is_one_send = transfers.size() == 1 && transfers[0].is_send();
  std::optional<Error> error = caught([&] { check_transfers(transfers, executor); });
  if (!error && is_one_send && mailbox.complete_at_once(transfers[0])) return sent();

  if (!is_one_send) queue_.post_deferred();
  Request& request = queue_.make(Request::Kind::transfers, name_batch(transfers));
  Future future = Access::future(&request);
  request.only_receives = std::ranges::none_of(transfers, &Transfer::is_send);
  request.is_standing = Access::is_standing(executor);
  request.call.timeout = timeout_of_transfers(executor);
  request.receive.reset();
  if (transfers.size() == 1 && !is_one_send && !error) {
    request.receive = reports_source ? reporting_to(transfers[0], request.source) : transfers[0];
    transfers = {&*request.receive, 1};
  }
  if (queue_.watch_transfers(request)) return future;
  queue_.post_deferred();
  if (!error) error = caught([&] { mailbox.post(transfers, request.call.timeout, request); });
  if (error) request.complete(std::move(error));
  return future;
}

// Whether a call on a stream is enqueued later, by whoever runs the queue.
bool Engine::defers(const Executor& executor) const {
  bool is_tied = true;
  if (options_.async_execution)
    caught([&] { is_tied = is_tied_to_thread(Access::stream(executor), options_.device); });
  return !is_tied;
}

Future Engine::enqueue(std::string_view name, const Executor& executor, int source, Enqueue body,
                       bool is_deferred) {
  Request& request = queue_.make(Request::Kind::stream, name);
  request.source = source;
  Future future = Access::future(&request);
  const bool throws = !Access::is_async(executor, options_);
  auto run = [this, &request, throws, body = std::move(body)] {
    const auto error = caught([&] {
      body(backend_->streams(),
           [&request](std::optional<Error> result) { request.complete(std::move(result)); });
    });
    if (!error) return;
    request.complete(throws ? std::nullopt : error);
    if (throws) throw Error(*error);
  };
  if (!is_deferred) return run(), future;
  submit(std::move(run), async);
  queue_.hurry();
  return future;
}

Future Engine::submit_on_stream(Call& given, const Executor& executor, const Lists& given_lists) {
  // A call that is enqueued later needs a copy of all that it refers to.
  const auto copy = defers(executor) ? std::make_shared<Request>(queue_) : nullptr;
  if (copy) copy->adopt(given, given_lists);
  const auto body = [this, copy, &call = copy ? copy->call : given,
                     stream = Access::stream(executor),
                     lists = copy ? Lists() : given_lists](Streams* streams, Streams::Done done) {
    std::optional<Error> refusal;
    if (std::exchange(call.custom, nullptr) != nullptr)
      refusal.emplace(Code::unsupported, "a reduction of your own runs only on host memory");
    if (streams == nullptr) refusal = lack_of_streams();
    if (refusal) call.refusal = &*refusal;
    const auto run = [&](const Call& checked) {
      if (streams == nullptr) return backend_->run(checked);
      if (is_opaque(call.dtype)) call.dtype = DType::u8;
      streams->enqueue(checked, stream, std::move(done));
    };
    in_turn([&] { runner_.check_and_run(call, lists, run); });
  };
  return enqueue(given.shape().name, executor, -1, body, copy != nullptr);
}

Future Engine::submit_on_stream(std::span<const Transfer> given, const Executor& executor,
                                int source) {
  const std::string_view name = name_batch(given);
  const auto body = [this, name, transfers = std::vector(given.begin(), given.end()),
                     cause = caught([&] { check_transfers(given, executor); }),
                     time = when(executor)](Streams* streams, Streams::Done done) {
    if (streams == nullptr) throw blame(name, backend_->rank(), lack_of_streams());
    if (cause) backend_->health().fail(*cause);
    streams->enqueue(transfers, time, std::move(done));
  };
  return enqueue(name, executor, source, body, defers(executor));
}

Future Engine::supervise(const StreamCalls& calls, const Executor& executor,
                         FunctionRef<void()> enqueue_calls) {
  const auto body = [&](Streams* streams, Streams::Done done) {
    if (streams == nullptr) throw lack_of_streams("supervise");
    in_turn([&] { streams->supervise(calls, when(executor), enqueue_calls, std::move(done)); });
  };
  return enqueue(calls.name(), executor, -1, body, /*is_deferred=*/false);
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

void Engine::drain() {
  if (std::uncaught_exceptions() > 0 && queue_.has_pending()) {
    abort("met an exception while it had async calls pending");
  }
  queue_.drain();
}

}  // namespace unisono::internal
