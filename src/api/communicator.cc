// The public methods of Communicator. Each describes its call and hands it to the Engine.
#include <fmt/format.h>

#include <unisono/communicator.hpp>

#include "api/access.hpp"
#include "api/engine.hpp"
#include "api/options.hpp"
#include "core/errors.hpp"

namespace unisono {

using internal::Call;
using internal::Collective;

namespace {

void release(std::unique_ptr<internal::Engine>& engine) noexcept {
  if (!engine) return;
  if (engine->guard().inherited()) return internal::abandon(engine);
  internal::caught([&] { engine->drain(); });
  engine.reset();
}

[[gnu::noinline]] Future submit_unplanned(internal::Engine& engine, Collective collective,
                                          const ConstBuffer& in, const Buffer& out, Op op, int root,
                                          const Executor& executor) {
  Call call(collective, in, out, op, root);
  return engine.submit(call, executor);
}

// For a collective without lists.
[[gnu::always_inline]] inline Future submit_whole(internal::Engine& engine, Collective collective,
                                                  const ConstBuffer& in, const Buffer& out, Op op,
                                                  int root, const Executor& executor) {
  using internal::Access;
  if (!Access::is_plain(executor, engine.options()))
    return submit_unplanned(engine, collective, in, out, op, root, executor);
  engine.run_by_plan(collective, in, out, op, root, Access::timeout(executor, engine.options()));
  return {};
}

[[noreturn, gnu::cold, gnu::noinline]] void reject_empty() {
  throw Error(Code::invalid_argument,
              "this Communicator is empty: it was moved from, never connected, or split with "
              "no_color");
}

}  // namespace

Communicator::Communicator() noexcept = default;
Communicator::Communicator(Communicator&& other) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  if (this != &other) {
    release(engine_);
    engine_ = std::move(other.engine_);
  }
  return *this;
}

Communicator::~Communicator() { release(engine_); }

internal::Engine& Communicator::engine() const {
  if (!engine_) reject_empty();
  engine_->guard().throw_if_inherited();
  return *engine_;
}

int Communicator::rank() const { return engine().backend().rank(); }
int Communicator::size() const { return engine().backend().size(); }
const std::string& Communicator::name() const { return engine().options().name; }
int Communicator::job_rank() const { return internal::job_rank_of(engine().options(), rank()); }

Future Communicator::all_reduce(const ConstBuffer& in, const Buffer& out, Op op,
                                const Executor& executor) {
  return submit_whole(engine(), Collective::all_reduce, in, out, op, 0, executor);
}

Future Communicator::reduce(const ConstBuffer& in, const Buffer& out, int root, Op op,
                            const Executor& executor) {
  return submit_whole(engine(), Collective::reduce, in, out, op, root, executor);
}

Future Communicator::reduce_scatter(const ConstBuffer& in, const Buffer& out, Op op,
                                    const Executor& executor) {
  return submit_whole(engine(), Collective::reduce_scatter, in, out, op, 0, executor);
}

Future Communicator::reduce_scatter(ConstBufferList in, const Buffer& out, Op op,
                                    const Executor& executor) {
  Call call(Collective::reduce_scatter, {}, out, op);
  return engine().submit(call, executor, {.in = &in});
}

Future Communicator::all_gather(const ConstBuffer& in, const Buffer& out,
                                const Executor& executor) {
  return submit_whole(engine(), Collective::all_gather, in, out, Op::sum, 0, executor);
}

Future Communicator::all_gather(const ConstBuffer& in, BufferList out, const Executor& executor) {
  Call call(Collective::all_gather, in);
  return engine().submit(call, executor, {.out = &out});
}

Future Communicator::all_to_all(const ConstBuffer& in, const Buffer& out,
                                const Executor& executor) {
  return submit_whole(engine(), Collective::all_to_all, in, out, Op::sum, 0, executor);
}

Future Communicator::all_to_all(ConstBufferList in, BufferList out, const Executor& executor) {
  Call call(Collective::all_to_all);
  return engine().submit(call, executor, {&in, &out});
}

Future Communicator::broadcast(const ConstBuffer& in, const Buffer& out, int root,
                               const Executor& executor) {
  return submit_whole(engine(), Collective::broadcast, in, out, Op::sum, root, executor);
}

Future Communicator::gather(const ConstBuffer& in, const Buffer& out, int root,
                            const Executor& executor) {
  return submit_whole(engine(), Collective::gather, in, out, Op::sum, root, executor);
}

Future Communicator::scatter(const ConstBuffer& in, const Buffer& out, int root,
                             const Executor& executor) {
  return submit_whole(engine(), Collective::scatter, in, out, Op::sum, root, executor);
}

Future Communicator::gather(const ConstBuffer& in, BufferList out, int root,
                            const Executor& executor) {
  Call call(Collective::gather, in, {}, Op::sum, root);
  return engine().submit(call, executor, {.out = &out});
}

Future Communicator::scatter(ConstBufferList in, const Buffer& out, int root,
                             const Executor& executor) {
  Call call(Collective::scatter, {}, out, Op::sum, root);
  return engine().submit(call, executor, {.in = &in});
}

Future Communicator::permute(const ConstBuffer& in, const Buffer& out, std::optional<int> source,
                             std::span<const int> targets, const Executor& executor) {
  Call call(Collective::permute, in, out);
  call.source = source;
  call.targets = targets;
  return engine().submit(call, executor);
}

Future Communicator::barrier(const Executor& executor) {
  return submit_whole(engine(), Collective::barrier, {}, {}, Op::sum, 0, executor);
}

Future Communicator::refuse(const Error& cause, const Executor& executor) {
  Call call(Collective::refused);
  call.refusal = &cause;
  return engine().submit(call, executor);
}

Future Communicator::submit(std::function<void()> task, const Executor& executor) {
  return engine().submit(std::move(task), executor);
}

Future Communicator::send(const ConstBuffer& in, int target, int tag, const Executor& executor) {
  return group({Transfer::send(in, target, tag)}, executor);
}

Future Communicator::recv(const Buffer& out, int source, int tag, const Executor& executor) {
  const Transfer transfer = Transfer::recv(out, source, tag);
  return engine().submit({&transfer, 1}, executor, /*reports_source=*/true);
}

Future Communicator::recv_up_to(const Buffer& out, size_t& count, int source, int tag,
                                const Executor& executor) {
  const Transfer transfer = Transfer::recv_up_to(out, count, source, tag);
  return engine().submit({&transfer, 1}, executor, /*reports_source=*/true);
}

Future Communicator::group(std::span<const Transfer> transfers, const Executor& executor) {
  return engine().submit(transfers, executor);
}

Communicator Communicator::split(int color, int key) {
  Options inherited = engine().options();
  inherited.name.clear();
  return split(color, key, inherited);
}

Communicator Communicator::split(int color, int key, const Options& options) {
  internal::Engine& parent = engine();
  Options resolved;
  std::optional<Error> refusal = internal::resolve_options(options, resolved);
  if (color < no_color) {
    refusal.emplace(Code::invalid_argument,
                    fmt::format("the color is {}, and must be no_color or 0 and up", color));
  }
  auto backend = parent.in_turn(
      [&] { return parent.backend().split(color, key, resolved, refusal ? &*refusal : nullptr); });
  return internal::Access::communicator(std::move(backend), resolved);
}

Communicator Communicator::shrink() { return shrink(engine().options()); }

Communicator Communicator::shrink(const Options& options) { return shrink_without({}, options); }

Communicator Communicator::shrink_without(const std::vector<int>& gone) {
  return shrink_without(gone, engine().options());
}

Communicator Communicator::shrink_without(const std::vector<int>& gone, const Options& options) {
  Options resolved;
  if (const std::optional<Error> cause = internal::resolve_options(options, resolved))
    throw internal::blame("shrink", rank(), *cause);
  Communicator survivors;
  survivors.engine_ = engine().shrink(gone, resolved);
  return survivors;
}

std::span<const int> Communicator::parent_ranks() const { return engine().parent_ranks(); }

SymmetricBuffer Communicator::allocate(size_t count, DType dtype) {
  return engine().allocate(count, dtype, /*on_device=*/false);
}

SymmetricBuffer Communicator::allocate_on_device(size_t count, DType dtype) {
  return engine().allocate(count, dtype, /*on_device=*/true);
}

void Communicator::register_memory(const Memory& memory) {
  internal::Streams* streams = engine().backend().streams();
  if (streams == nullptr || memory.data() == nullptr) return;
  const auto cause =
      internal::caught([&] { streams->register_memory(memory.data_, memory.bytes()); });
  if (cause) throw internal::blame("register_memory", rank(), *cause);
}

void Communicator::put(const Buffer& remote, const ConstBuffer& local, int target,
                       const Executor& executor) {
  engine().check("put",
                 [&](auto& checker) { checker.check_copy(remote, local, "target", target); });
  engine().one_sided("put", executor).put(remote, local, nullptr, target, engine().when(executor));
}

void Communicator::get(const Buffer& local, const ConstBuffer& remote, int source,
                       const Executor& executor) {
  engine().check("get",
                 [&](auto& checker) { checker.check_copy(local, remote, "source", source); });
  engine().one_sided("get", executor).get(local, remote, source, engine().when(executor));
}

void Communicator::put_signal(const Buffer& remote, const ConstBuffer& local, uint64_t* signal,
                              uint64_t value, SignalOp op, int target, const Executor& executor) {
  const internal::Signal change{signal, value, op};
  engine().check("put_signal", [&](auto& checker) {
    checker.check_copy(remote, local, "target", target);
    checker.check(change);
  });
  engine()
      .one_sided("put_signal", executor)
      .put(remote, local, &change, target, engine().when(executor));
}

uint64_t Communicator::wait_signal(const uint64_t* signal, Compare compare, uint64_t value,
                                   int source, const Executor& executor) {
  const internal::SignalWait wait{signal, compare, value, source, engine().when(executor)};
  engine().check("wait_signal", [&](auto& checker) { checker.check(wait); });
  return engine().one_sided("wait_signal", executor).wait_signal(wait);
}

void Communicator::fence(const Executor& executor) { quiet(executor); }

void Communicator::quiet(const Executor& executor) {
  engine().one_sided("quiet", executor).quiet(engine().when(executor));
}

void Communicator::abort() { engine().abort("called abort()"); }

void Communicator::abort(const Error& cause) { engine().backend().health().fail(cause); }

std::vector<int> Communicator::late_ranks() const {
  return engine().backend().health().late_ranks();
}

Health Communicator::health() const { return {engine().backend().health().check()}; }

Algorithm Communicator::last_algorithm() const { return engine().backend().last_algorithm(); }

Statistics Communicator::statistics() const { return engine().backend().health().statistics(); }

std::string Communicator::to_string() const {
  if (!engine_) return "empty communicator";
  return fmt::format("rank {} of {} ({})", rank(), size(), engine().backend().describe());
}

}  // namespace unisono
