// The custom calls that replace XLA's collectives. unisono/jax/_rewrite.py defines their arguments,
// and unisono/jax/_runtime.py compiles and loads this file.
#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <string_view>

#include "cliques.hpp"
#include "ragged.hpp"
#include "starts.hpp"

namespace unisono::jax {
namespace {

namespace ffi = xla::ffi;

// Must match _Kind in _rewrite.py.
enum class Kind : int32_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  permute,
  ragged_all_to_all,
  pass,
  gate,
  begin
};

// The functions of the same names in _runtime.py.
struct Hooks {
  Communicator* (*renew)(const int64_t* devices, size_t size, int rank, int64_t run, char* why,
                         size_t room);
  void (*fail)(const int64_t* devices, size_t size, int64_t run, const char* cause);
  void (*give_up)(const char* cause);
  XLA_FFI_Handler* (*find_handler)(const char* target);
};
Hooks hooks;

// Never destroyed: XLA's threads may use it while the process exits.
Registry& registry = *new Registry;
Starts& starts = *new Starts;

// One device's execution of a program.
struct Execution {
  // XLA skips the rest of a program after an error, so tell everyone who may wait for this device.
  void fail(const std::string& cause) const {
    for (Clique* clique : registry.cliques_of(program, device))
      hooks.fail(clique->devices.data(), clique->devices.size(), clique->count_run(id),
                 cause.c_str());
  }

  // A Python traceback has its point at the end, so that is what remains of a long message.
  std::string blame(std::string_view message) const {
    constexpr size_t kLongest = 2000;
    if (message.size() > kLongest) message.remove_prefix(message.size() - kLongest);
    return "aborted: device " + std::to_string(device) + " has failed: " + std::string(message);
  }

  int64_t program;
  int64_t id;
  int32_t device;
  std::string_view name = {};  // of the jitted function
};

// A process in which a program has failed may have skipped a step, or may have made up for it. It
// then calls a barrier, so that all ranks get a mismatch. They go on only if they have dispatched
// as many programs since the clique's last run, and are in the same call of a function of one name.
template <class Describe, class Collective>
void in_step(const Describe& describe_execution, Clique& clique, Communicator& comm,
             const Collective& collective) {
  const int64_t failures = dispatches.failed;
  int64_t& seen = clique.failures_seen[comm.rank()];
  const bool is_in_doubt = seen != failures;
  try {
    if (!is_in_doubt) return collective(comm);
    comm.barrier();
  } catch (const Error& error) {
    if (error.code() != Code::mismatch) throw;
  }
  const auto step =
      static_cast<int32_t>(std::hash<std::string_view>()(describe_execution().name) + clique.gap);
  std::array<int64_t, 3> most{step, -int64_t{step}, is_in_doubt ? comm.job_rank() : -1};
  comm.all_reduce(most, Op::max);
  seen = failures;
  try {
    if (most[2] < 0 || most[0] == -most[1]) return collective(comm);
  } catch (const Error& error) {
    if (most[2] < 0 || error.code() != Code::mismatch) throw;
  }
  const std::string cause = "a program failed on the job's rank " + std::to_string(most[2]) +
                            ", and the processes have since dispatched different programs";
  hooks.give_up(("mismatch: " + cause).c_str());
  throw Error(Code::aborted, cause);
}

// Calls `collective` with the place's communicator. That is formed at its first use, and again if
// it turns out to have failed in an earlier run.
template <class Describe, class Collective>
ffi::Error communicate(const Describe& describe_execution, const Place& place,
                       const Collective& collective) {
  Clique& clique = *place.clique;
  Communicator*& comm = clique.comms[place.rank];
  while (true) {
    std::optional<Error> error;
    if (comm != nullptr) {
      try {
        in_step(describe_execution, clique, *comm, collective);
        return ffi::Error::Success();
      } catch (const Error& thrown) {
        error = thrown;
      } catch (const std::exception& thrown) {
        error.emplace(Code::system, thrown.what());
      }
    }
    const Execution execution = describe_execution();
    std::array<char, 4096> why{};
    comm = hooks.renew(clique.devices.data(), clique.devices.size(), place.rank,
                       clique.count_run(execution.id), why.data(), why.size());
    if (comm != nullptr) continue;

    // An abort only passes on a failure, and `why` has the cause.
    std::string message = why.data();
    if (error && error->code() != Code::aborted)
      message = std::string(to_string(error->code())) + ": " + error->what();
    execution.fail(message.starts_with("aborted: ") ? message : execution.blame(message));
    return ffi::Error::Internal("unisono: " + message + " (in " + std::string(execution.name) +
                                ")");
  }
}

// Runs once for each call in a program, when XLA has compiled the program or read it from a cache.
ffi::Error load(ffi::Dictionary attributes) {
  const ffi::Dictionary setup = *attributes.get<ffi::Dictionary>("setup");
  const auto numbers = [&](std::string_view name) {
    const auto span = *setup.get<ffi::Span<const int64_t>>(name);
    return std::span(span.begin(), span.size());
  };
  registry.add(*setup.get<int64_t>("program"), *attributes.get<int64_t>("key"),
               {numbers("devices"), numbers("groups"), numbers("starts"), numbers("pairs")});
  return ffi::Error::Success();
}

// `labels` has a label for each operand, and a semicolon after each.
ffi::Error run(ffi::Context context, ffi::RemainingArgs args, ffi::RemainingRets results, Kind kind,
               int32_t op, ffi::Span<const int32_t> dtypes, std::string_view labels, int64_t key,
               ffi::Dictionary setup) {
  // A collective that succeeds has no need of this.
  const auto describe_execution = [&] {
    return Execution{*setup.get<int64_t>("program"), context.get<ffi::RunId>()->run_id,
                     *context.get<ffi::DeviceOrdinal>(), *setup.get<std::string_view>("name")};
  };
  const auto buffer = [&](const ffi::AnyBuffer& any, size_t index) {
    return Buffer(any.untyped_data(), any.element_count(), static_cast<DType>(dtypes[index]));
  };
  const auto in = [&](size_t index) { return buffer(*args.get<ffi::AnyBuffer>(index + 1), index); };
  const auto out = [&](size_t index) {
    return buffer(**results.get<ffi::AnyBuffer>(index), index);
  };

  uint32_t partition = 0;
  std::memcpy(&partition, args.get<ffi::AnyBuffer>(0)->untyped_data(), sizeof(partition));
  const size_t count = dtypes.size();
  if (results.size() > count)
    std::memcpy((*results.get<ffi::AnyBuffer>(count))->untyped_data(), &partition,
                sizeof(partition));
  if (kind == Kind::pass) {
    const ffi::AnyBuffer from = *args.get<ffi::AnyBuffer>(1);
    if (from.size_bytes() != 0) std::memmove(out(0).data(), from.untyped_data(), from.size_bytes());
  }
  if (kind == Kind::begin) {
    const auto [program, id, device, name] = describe_execution();
    for (Clique* clique : registry.cliques_of(program, device)) clique->count_run(id);
    starts.note(device, id);
  }
  if (kind >= Kind::pass) return ffi::Error::Success();

  const Place& place = registry.place(key, partition);
  return communicate(describe_execution, place, [&](Communicator& comm) {
    auto next_label = [rest = labels]() mutable {
      const std::string_view label = rest.substr(0, rest.find(';'));
      rest.remove_prefix(label.size() + 1);
      return with_label(label);
    };
    if (kind == Kind::ragged_all_to_all) {
      const auto operand = [&](size_t index) { return *args.get<ffi::AnyBuffer>(index + 1); };
      const Ragged call{operand(0), operand(1), operand(2), operand(3), operand(4), operand(5)};
      return call.run(comm, out(0), /*adds=*/op != 0, next_label());
    }
    if (kind == Kind::all_to_all && count > 1) {
      std::vector<ConstBuffer> from;
      std::vector<Buffer> to;
      for (size_t index = 0; index < count; ++index)
        from.emplace_back(in(index)), to.push_back(out(index));
      comm.all_to_all(from, to, next_label());
      return;
    }
    for (size_t index = 0; index < count; ++index) {
      const auto dimensions = args.get<ffi::AnyBuffer>(index + 1)->dimensions();
      const Executor label = next_label().with_shape({dimensions.begin(), dimensions.size()});
      if (kind == Kind::all_reduce)
        comm.all_reduce(in(index), out(index), static_cast<Op>(op), label);
      if (kind == Kind::all_gather) comm.all_gather(in(index), out(index), label);
      if (kind == Kind::reduce_scatter)
        comm.reduce_scatter(in(index), out(index), static_cast<Op>(op), label);
      if (kind == Kind::all_to_all) comm.all_to_all(in(index), out(index), label);
      if (kind == Kind::permute)
        comm.permute(in(index), out(index), place.source, place.targets, label);
    }
  });
}

// Tells a Python callback which execution it is part of, for unisono_jax_failed.
ffi::Error locate(ffi::RunId id, int32_t device, ffi::Result<ffi::BufferR1<ffi::S64>> result,
                  int64_t mark, int64_t program) {
  std::ranges::copy(std::array<int64_t, 4>{mark, program, id.run_id, device}, result->typed_data());
  return ffi::Error::Success();
}

XLA_FFI_Handler* handler_of(std::string_view target) {
  thread_local std::map<std::string, XLA_FFI_Handler*, std::less<>> known;
  if (const auto found = known.find(target); found != known.end()) return found->second;
  XLA_FFI_Handler* handler = hooks.find_handler(std::string(target).c_str());
  if (handler != nullptr) known.emplace(target, handler);
  return handler;
}

// Runs somebody else's custom call, in order to see it fail: XLA has no hook for that. The first
// two attributes are ours, and hold the program's key and the real target.
XLA_FFI_Error* watch(XLA_FFI_CallFrame* frame) {
  const XLA_FFI_Attrs own = frame->attrs;
  const auto* name = static_cast<const XLA_FFI_ByteSpan*>(own.attrs[1]);
  const std::string_view target(name->ptr, name->len);
  XLA_FFI_Handler* handler = handler_of(target);

  frame->attrs = {own.struct_size, own.extension_start, own.size - 2,
                  own.types + 2,   own.names + 2,       own.attrs + 2};
  XLA_FFI_Error* error =
      handler != nullptr
          ? handler(frame)
          : ffi::internal::CreateError(frame->api, {ffi::ErrorCode::kNotFound,
                                                    "no FFI handler for " + std::string(target)});
  frame->attrs = own;
  if (error == nullptr) return nullptr;

  ffi::DiagnosticEngine unused;
  const Execution execution{
      *static_cast<const int64_t*>(static_cast<const XLA_FFI_Scalar*>(own.attrs[0])->value),
      ffi::CtxDecoding<ffi::RunId>::Decode(frame->api, frame->ctx, unused).value().run_id,
      ffi::CtxDecoding<ffi::DeviceOrdinal>::Decode(frame->api, frame->ctx, unused).value()};
  ++dispatches.failed;
  execution.fail(execution.blame(ffi::internal::GetErrorMessage(frame->api, error)));
  return error;
}

}  // namespace
}  // namespace unisono::jax

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(unisono::jax::Kind);

#pragma GCC visibility push(default)

extern "C" void unisono_jax_set_hooks(decltype(unisono::jax::Hooks::renew) renew,
                                      decltype(unisono::jax::Hooks::fail) fail,
                                      decltype(unisono::jax::Hooks::give_up) give_up,
                                      decltype(unisono::jax::Hooks::find_handler) find_handler) {
  unisono::jax::hooks = {renew, fail, give_up, find_handler};
}

extern "C" void unisono_jax_count(int all, int failed) {
  unisono::jax::dispatches.all += all;
  unisono::jax::dispatches.failed += failed;
}

extern "C" bool unisono_jax_await_start(int32_t device, int64_t* id) {
  return unisono::jax::starts.take(device, *id);
}

extern "C" void unisono_jax_failed(int64_t program, int64_t id, int32_t device,
                                   const char* message) {
  const unisono::jax::Execution execution{program, id, device};
  ++unisono::jax::dispatches.failed;
  execution.fail(execution.blame(message));
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(unisono_jax_locate, unisono::jax::locate,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::RunId>()
                                  .Ctx<xla::ffi::DeviceOrdinal>()
                                  .Ret<xla::ffi::BufferR1<xla::ffi::S64>>()
                                  .Attr<int64_t>("mark")
                                  .Attr<int64_t>("program"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(unisono_jax_load, unisono::jax::load,
                              xla::ffi::Ffi::BindInstantiate().Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(unisono_jax_collective, unisono::jax::run,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::Context>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<unisono::jax::Kind>("kind")
                                  .Attr<int32_t>("op")
                                  .Attr<xla::ffi::Span<const int32_t>>("dtypes")
                                  .Attr<std::string_view>("labels")
                                  .Attr<int64_t>("key")
                                  .Attr<xla::ffi::Dictionary>("setup"));

extern "C" XLA_FFI_Error* unisono_jax_watch(XLA_FFI_CallFrame* frame) {
  // At registration XLA asks for the handler's API version, which any of our handlers can give.
  const auto* extension = frame->extension_start;
  const bool is_query = extension != nullptr && extension->type == XLA_FFI_Extension_Metadata;
  return is_query ? unisono_jax_collective(frame) : unisono::jax::watch(frame);
}

#pragma GCC visibility pop
