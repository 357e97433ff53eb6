#include "group.hpp"

#include <thread>

#include "../../ext/block_shapes.hpp"

namespace unisono::python {
namespace {

using Use = Array::Use;

bool is_list(nb::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

bool is_collection(nb::handle object) {
  return is_list(object) || PyDict_Check(object.ptr()) || PyIter_Check(object.ptr()) != 0 ||
         PyDictValues_Check(object.ptr());
}

// One side of a collective: an array, or a list with one for each rank.
struct Side {
  Side() = default;
  Side(Arrays& arrays, nb::handle object, const char* role, Use use, bool may_be_list) {
    if (may_be_list && is_list(object)) {
      list = arrays.add_each(object, role, use);
    } else {
      whole = arrays.add(object, role, use);
    }
  }

  Buffer whole;
  std::optional<std::vector<Buffer>> list;
};

struct Collective {
  Future start(Communicator& comm, Executor executor) const {
    const int rank = root.value_or(-1);
    if (name == "all_reduce") return comm.all_reduce(in.whole, out.whole, op, executor);
    if (name == "barrier") return comm.barrier(executor);
    if (name == "broadcast" && out.list) return broadcast_each(comm, *out.list, executor);
    if (name == "broadcast") return comm.broadcast(in.whole, out.whole, rank, executor);
    if (name == "reduce") return comm.reduce(in.whole, out.whole, rank, op, executor);
    if (name == "gather") {
      return out.list ? comm.gather(in.whole, *out.list, rank, executor)
                      : comm.gather(in.whole, out.whole, rank, executor);
    }
    if (name == "scatter") {
      return in.list ? comm.scatter(*in.list, out.whole, rank, executor)
                     : comm.scatter(in.whole, out.whole, rank, executor);
    }
    if (name == "permute") return comm.permute(in.whole, out.whole, root, targets, executor);
    if (name == "reduce_scatter") {
      return in.list ? comm.reduce_scatter(*in.list, out.whole, op, executor)
                     : comm.reduce_scatter(in.whole, out.whole, op, executor);
    }
    if (name == "all_gather") {
      return out.list ? comm.all_gather(in.whole, *out.list, executor)
                      : comm.all_gather(in.whole, out.whole, executor);
    }
    return in.list && out.list ? comm.all_to_all(*in.list, *out.list, executor)
                               : comm.all_to_all(in.whole, out.whole, executor);
  }

  // Each step has the label of the whole layout, so ranks that differ find out at the first.
  Future broadcast_each(Communicator& comm, const std::vector<Buffer>& list,
                        Executor executor) const {
    const auto steps = [&comm, arrays = list.empty() ? std::vector<Buffer>(1) : list,
                        rank = root.value_or(-1), label = layout, executor, waits = !is_on_stream] {
      Future last;
      for (const Buffer& array : arrays) {
        last = comm.broadcast(array, rank, executor.with_label(label));
        if (waits) last.wait();
      }
      return last;
    };
    return is_on_stream ? steps() : comm.submit(steps, executor.with_label({}));
  }

  std::string_view name;
  Side in = {};
  Side out = {};
  Op op = Op::sum;
  std::optional<int> root = {};  // or the source of a permute
  std::vector<int> targets = {};
  // For a broadcast of several arrays.
  std::string layout = {};
  bool is_on_stream = false;
};

// None is only for an array that some ranks do not use.
void require_arrays(std::string_view name, nb::handle in, nb::handle out) {
  if (name == "barrier") return;
  if (in.is_none() && name != "broadcast" && name != "scatter" && name != "permute")
    reject("the input is None");
  if (out.is_none() && name != "reduce" && name != "gather") reject("the output is None");
}

// A user's reduction must get the type that it was made for.
void require_type_of(nb::handle sample, const Arrays& arrays) {
  const DType wanted = Array(sample, "the reduction", Use::read, {}).buffer().dtype();
  for (const Array& array : arrays.all()) {
    if (const DType given = array.buffer().dtype(); given != wanted) {
      reject("an array is " + std::string(to_string(given)) + ", but the reduction is for " +
             std::string(to_string(wanted)));
    }
  }
}

uint64_t* signal_in(Arrays& arrays, nb::handle signal) {
  const Buffer buffer = arrays.add_in_place(signal, "signal", Use::write);
  if (buffer.dtype() != DType::u64 || buffer.count() != 1)
    reject("signal must be one uint64 of a symmetric array, such as signals[i:i + 1]");
  return static_cast<uint64_t*>(buffer.data());
}

}  // namespace

struct Group::Setting {
  void read(const How& how) {
    returns_early = how.async_op || !how.stream.is_none();
    if (how.async_op) executor = async;
    if (!how.stream.is_none()) {
      const auto stream = nb::cast<uintptr_t>(
          call_python("unisono._arrays", "stream_handle", nb::make_tuple(how.stream)));
      executor = on(reinterpret_cast<void*>(stream));
      arrays = Arrays(stream);
    }
    if (!how.timeout.is_none())
      executor = executor.with_timeout(duration_of("timeout", how.timeout));
    if (how.label.is_none()) return;
    std::string_view label;
    if (!nb::try_cast(how.label, label)) reject("the label must be a str");
    executor = executor.with_label(label);
  }

  // Has the ranks compare the shape of the array at `first`, or of all from there on.
  void compare_shapes(size_t first, bool is_list_of_blocks) {
    auto rest = arrays.all() | std::views::drop(first);
    if (is_list_of_blocks) {
      for (const Array& block : rest) shapes.add(block.dimensions());
      executor = executor.with_shape(shapes.joined());
    } else if (!rest.empty()) {
      executor = executor.with_shape(rest.front().dimensions());
    }
  }

  Executor executor;
  BlockShapes shapes;
  bool returns_early = false;
  bool is_collective = false;
  bool is_standing = false;
  bool has_task = false;  // which, like a callback, needs the communicator until it has run
  Arrays arrays;
  std::shared_ptr<Received> received;
};

Group::Group(Communicator communicator, Options options)
    : Group(SharedGroup{std::make_shared<Communicator>(std::move(communicator)), nullptr},
            std::move(options)) {}

Group::Group(SharedGroup shared, Options options)
    : before_collective_(std::move(shared.before_collective)), options_(std::move(options)) {
  options_.name.clear();  // the groups that come from this one are named after it
  // Destroying a Communicator waits for its callbacks, which take the GIL, so release the GIL.
  Communicator* const pointer = shared.communicator.get();
  communicator_ = {pointer,
                   [owner = std::move(shared.communicator)](Communicator* /*same*/) mutable {
                     const WithoutGil released;
                     owner.reset();
                   }};
}

// Polls, because Future::wait would mark the call's error as observed.
void Group::await_quietly(const Pending& call, std::chrono::steady_clock::time_point limit) const {
  const std::shared_ptr<Communicator> comm = communicator_;
  const WithoutGil released;
  for (std::chrono::microseconds nap(20); !call.future().ready();
       nap = std::min(2 * nap, std::chrono::microseconds(5000))) {
    if (comm && (Signals::poll() || std::chrono::steady_clock::now() > limit)) comm->abort();
    std::this_thread::sleep_for(nap);
  }
}

void Group::close(std::optional<double> grace) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point limit =
      grace ? Clock::now() +
                  std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(*grace))
            : Clock::time_point::max();
  // The destructor keeps the other ranks from waiting for this one, so it does the waiting unless a
  // callback may still need the communicator.
  if (!grace && !pending_.has_callbacks()) std::exchange(communicator_, nullptr).reset();
  try {
    for (pending_.reap(); const std::shared_ptr<Pending> call = pending_.oldest(); pending_.reap())
      await_quietly(*call, limit);
    std::exchange(communicator_, nullptr).reset();
    pending_.reap();
  } catch (const Error&) {
    pending_ = {};  // in a forked child, which has no calls under way
    communicator_.reset();
  }
}

std::shared_ptr<Communicator> Group::communicator() const {
  if (!communicator_) reject("this Communicator is closed");
  return communicator_;
}

// On a GPU backend, a call on PyTorch's CUDA tensors takes its current stream if it is given none.
nb::object Group::stream_for(nb::handle given, nb::handle in, nb::handle out) const {
  if (options_.backend.empty() || !given.is_none()) return nb::borrow(given);
  return call_python("unisono._arrays", "current_stream", nb::make_tuple(in, out));
}

template <class Body>
nb::object Group::start(Setting& setting, const Body& body) {
  const std::shared_ptr<Communicator> comm = communicator();
  while (const std::shared_ptr<Pending> earlier =
             setting.is_collective ? pending_.find_dependency(setting.arrays) : nullptr) {
    Signals::refuse_in_handler();
    await_quietly(*earlier, std::chrono::steady_clock::time_point::max());
    earlier->try_finish();
    setting.arrays.read_again();
  }
  pending_.reap();
  if (!setting.returns_early) {
    Future future = waiting([&] { return body(*comm); });
    pending_.reap();
    setting.arrays.write_back();
    return Outcome::of_blocking(future.source(), std::move(setting.received));
  }
  // The call must be in `pending_` before a signal handler's exception can propagate.
  std::optional<Future> future;
  const auto call = [&] {
    auto added = std::make_shared<Pending>(*future, std::move(setting.arrays));
    added->is_standing = setting.is_standing;
    added->has_callback = setting.has_task;
    added->received = setting.received;
    if (setting.is_collective || !added->try_finish()) pending_.add(added, setting.is_collective);
    return added;
  };
  try {
    waiting([&] { return future = body(*comm); });
  } catch (...) {
    if (future) call();
    throw;
  }
  return nb::cast(Outcome{call(), -1, setting.received});
}

nb::object Group::collective(std::string_view name, nb::handle in, nb::handle out, nb::handle op,
                             nb::handle root, nb::handle targets, How how) {
  Setting setting;
  setting.is_collective = true;
  Collective call{name};
  std::array<nb::object, 2> views;
  nb::object leaves;
  std::optional<Error> refusal;
  try {
    if (name == "broadcast" && is_collection(out)) {
      if (!in.is(out)) reject("a list or dict of arrays is broadcast in place, so leave out=");
      const nb::object flat =
          call_python("unisono._arrays", "flatten", nb::make_tuple(out, how.label));
      in = out = leaves = flat[0];
      call.layout = nb::cast<std::string>(flat[1]);
    }
    const nb::object stream = stream_for(how.stream, in, out);
    how.stream = stream;
    setting.read(how);
    call.is_on_stream = !stream.is_none();
    setting.has_task = leaves.is_valid();
    if (!root.is_none()) call.root = int_of(name == "permute" ? "source" : "root", root);
    require_arrays(name, in, out);
    if (!op.is_none() && !nb::isinstance<nb::str>(op) && nb::hasattr(op, "_native")) {
      call.op = nb::cast<const Reduction&>(op.attr("_native"));
      views[0] = call_python(op.attr("_view"), nb::make_tuple(in));
      views[1] = in.is(out) ? views[0] : call_python(op.attr("_view"), nb::make_tuple(out));
      std::tie(in, out) = std::pair(views[0], views[1]);
    } else if (!op.is_none()) {
      call.op = enum_of("op", op, Op::bit_xor);
    }
    const bool both_lists = name == "all_to_all";
    const bool only_reads =
        name == "broadcast" && in.is(out) && call.root == communicator()->rank();
    call.out = {setting.arrays, out, "the output", only_reads ? Use::read : Use::write,
                both_lists || leaves.is_valid() || name.ends_with("gather")};
    const size_t outputs = setting.arrays.all().size();
    call.in = in.is(out) ? call.out
                         : Side(setting.arrays, in, "the input", Use::read,
                                both_lists || name.ends_with("scatter"));
    if (both_lists && call.in.list.has_value() != call.out.list.has_value())
      reject("the input and the output must both be arrays, or both be lists");
    if (call.in.list && name.ends_with("gather")) reject("the input must be an array");
    setting.arrays.check_outputs(/*may_be_tied=*/leaves.is_valid());
    const bool goes_by_output =
        in.is(out) || (name == "broadcast" && call.root != communicator()->rank());
    setting.compare_shapes(goes_by_output ? 0 : outputs, call.in.list && name == "reduce_scatter");
    if (views[0]) require_type_of(nb::object(op.attr("_sample")), setting.arrays);
    if (!targets.is_none()) {
      for (const nb::handle target : targets) call.targets.push_back(int_of("a target", target));
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    refusal = as_error();
  } catch (const std::exception&) {
    refusal = as_error();
  }
  return start(setting, [&](Communicator& comm) {
    if (before_collective_) before_collective_(!setting.returns_early);
    return refusal ? comm.refuse(*refusal, setting.executor) : call.start(comm, setting.executor);
  });
}

nb::object Group::transfers(std::span<const GivenTransfer> transfers, How how) {
  Setting setting;
  const nb::object stream =
      stream_for(how.stream, transfers.empty() ? nb::none() : transfers[0].array, nb::none());
  how.stream = stream;
  setting.read(how);
  std::vector<Transfer> batch;
  Buffer last;
  for (const auto& [is_send, array, given_peer, given_tag, may_be_short] : transfers) {
    if (array.is_none()) reject("the array is None");
    last = setting.arrays.add(array, is_send ? "the input" : "the output",
                              is_send ? Use::read : Use::write);
    const int peer = int_of(is_send ? "target" : "source", given_peer);
    const int tag = int_of("tag", given_tag);
    batch.push_back(is_send ? Transfer::send(last, peer, tag) : Transfer::recv(last, peer, tag));
    if (may_be_short)
      setting.received = std::make_shared<Received>(0, setting.arrays.all().back().width());
  }
  setting.arrays.check_outputs();
  setting.is_standing = !how.timeout.is_none() &&
                        duration_of("timeout", how.timeout) == no_timeout &&
                        std::ranges::none_of(batch, &Transfer::is_send);
  return start(setting, [&](Communicator& comm) {
    if (setting.received)
      return comm.recv_up_to(last, setting.received->count, batch[0].peer(), batch[0].tag(),
                             setting.executor);
    return batch.size() == 1 && !batch[0].is_send()
               ? comm.recv(last, batch[0].peer(), batch[0].tag(), setting.executor)
               : comm.group(batch, setting.executor);
  });
}

void Group::put(nb::handle remote, nb::handle local, int target) const {
  Arrays arrays;
  const Buffer to = arrays.add_in_place(remote, "remote", Use::write);
  const Buffer from = arrays.add(local, "local", Use::read);
  waiting([&, comm = communicator()] { return comm->put(to, from, target), 0; });
}

void Group::get(nb::handle local, nb::handle remote, int source) const {
  Arrays arrays;
  const Buffer to = arrays.add(local, "local", Use::write);
  const Buffer from = arrays.add_in_place(remote, "remote", Use::read);
  arrays.check_outputs();
  waiting([&, comm = communicator()] { return comm->get(to, from, source), 0; });
  arrays.write_back();
}

void Group::put_signal(nb::handle remote, nb::handle local, nb::handle signal, uint64_t value,
                       int op, int target) const {
  Arrays arrays;
  const Buffer to = arrays.add_in_place(remote, "remote", Use::write);
  const Buffer from = arrays.add(local, "local", Use::read);
  uint64_t* word = signal_in(arrays, signal);
  waiting([&, comm = communicator()] {
    return comm->put_signal(to, from, word, value, static_cast<SignalOp>(op), target), 0;
  });
}

uint64_t Group::wait_signal(nb::handle signal, int compare, uint64_t value, int source,
                            nb::handle timeout) const {
  Setting setting;
  setting.read({false, nb::none(), timeout});
  const uint64_t* word = signal_in(setting.arrays, signal);
  return waiting([&, comm = communicator()] {
    return comm->wait_signal(word, static_cast<Compare>(compare), value, source, setting.executor);
  });
}

}  // namespace unisono::python
