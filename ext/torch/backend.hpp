// Each of c10d's collectives, as calls on a Communicator.
#pragma once

#include <torch/version.h>

#include <limits>
#include <numeric>
#include <random>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "../shared_group.hpp"
#include "reduction.hpp"
#include "session.hpp"
#include "sparse.hpp"

namespace unisono::pytorch {

class Backend : public c10d::Backend {
 protected:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Result = c10::intrusive_ptr<c10d::Work>;
  using Type = c10d::OpType;

 public:
  // The backend is unusable until connect() or reconfigure(). Of `options`, only the time-out, the
  // name and the job's ranks count.
  Backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, unisono::Options options,
          const char* name = "unisono")
      : c10d::Backend(rank, size),
        store_(std::move(store)),
        options_(std::move(options)),
        session_(open(name, options_.timeout)) {
    init();
  }

  void connect(const std::string& prefix = "", std::function<bool()> gives_up = nullptr) {
    unisono::Options given = options_;
    given.interrupted = std::move(gives_up);
    session_->form(given, [&](const unisono::Options& options) {
      return unisono::connect(prefixed_store(std::make_shared<TorchStore>(store_), prefix), rank_,
                              size_, options);
    });
  }

  // Ends the pending calls of every backend at exit. The wait is bounded because an exit handler
  // cannot tell sys.exit(1) from a normal end.
  static void drain_all(bool in_trouble) {
    using namespace std::chrono_literals;
    const auto live = (std::scoped_lock(registry().mutex), registry().sessions);
    for (const auto& weak : live) {
      const auto session = weak.lock();
      if (!session) continue;
      session->drain(in_trouble ? 0s : 5s, 1s);
      // No callback may run once the interpreter shuts down.
      if (session->group().pending_receives != 0) session->close(0s);
    }
  }

  Session& session() const { return *session_; }
  python::SharedGroup share() const {
    return {session_->usable_communicator(), [weak = std::weak_ptr(session_)](bool blocks) {
              if (const auto session = weak.lock()) session->admit_direct_collective(blocks);
            }};
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return session_->backend_name; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>("unisono", session_->group().timeout.load());
  }
  void setTimeout(std::chrono::milliseconds timeout) override {
    session_->group().timeout = timeout;
  }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return requests_; }
  void waitForPendingWorks() override { session_->drain(no_timeout, no_timeout); }
  void shutdown() override { session_->close(); }
  void abort() override {
    if (const auto comm = session_->group().communicator()) comm->abort();
  }

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    unisono::Options part{.timeout = options->timeout, .name = options->group_name};
    for (const int rank : ranks)
      part.job_ranks.push_back(options_.job_ranks.empty() ? rank : options_.job_ranks.at(rank));
    return connected(store, static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()),
                     part);
  }
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override {
    return connected(store, rank, size, {.timeout = options->timeout, .name = options->group_name});
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override {
    using namespace std::chrono_literals;
    const std::shared_ptr<Communicator> old = session_->usable_communicator();
    const bool aborts = flags != 0;
    session_->drain(aborts ? 0ms : no_timeout, 0ms);
    const std::vector<int> gone(excluded.begin(), excluded.end());
    unisono::Options next{.timeout = options ? options->timeout : session_->group().timeout.load(),
                          .name = options_.name};
    for (int rank = 0; rank < size_; ++rank) {
      if (std::ranges::count(gone, rank) == 0)
        next.job_ranks.push_back(options_.job_ranks.empty() ? rank : options_.job_ranks[rank]);
    }
    const auto below = std::ranges::count_if(gone, [&](int rank) { return rank < rank_; });
    auto backend = make_like(store_, rank_ - static_cast<int>(below),
                             static_cast<int>(next.job_ranks.size()), next);
    backend->session_->form(next, [&](const unisono::Options& completed) {
      if (!survivors_) survivors_ = old->shrink_without(gone, completed);
      // PyTorch works the new ranks out from the list, so no other rank may be missing.
      for (int rank = 0; rank < size_; ++rank) {
        if (std::ranges::count(gone, rank) + std::ranges::count(survivors_.parent_ranks(), rank) ==
            0)
          throw Error(Code::peer_lost,
                      c10::str("shrink_group: rank ", rank, " is gone, but was not excluded"),
                      {rank});
      }
      if (survivors_.size() != backend->getSize())
        throw Error(Code::invalid_argument,
                    "shrink_group: a second try must exclude just the ranks that are gone");
      return std::move(survivors_);
    });
    return backend;
  }
#endif

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override { return handle_; }
  // The ranks meet in the store that they were created with.
  Result reconfigure(const c10d::ReconfigureOptions& options) override {
    std::vector<std::string> handles;
    std::visit([&](const auto& all) { handles.assign(all.begin(), all.end()); }, options.handles);
    if (options.handles.index() == 0) std::ranges::sort(handles);
    TORCH_CHECK(std::ranges::count(handles, handle_) == 1,
                "unisono: the handles must have this rank's own, once");
    TORCH_CHECK(uuids_.insert(options.uuid).second, "unisono: the uuid ", options.uuid,
                " was already used");
    rank_ = static_cast<int>(std::ranges::find(handles, handle_) - handles.begin());
    size_ = static_cast<int>(handles.size());
    options_.job_ranks.clear();
    options_.timeout = options.timeout.value_or(session_->group().timeout.load());
    connect(c10::str("reconfigure/", options.uuid, "/"));
    auto work = session_->make_work({Type::UNKNOWN, "reconfigure"}, {}, {});
    work->complete(nullptr);
    return work;
  }
#endif

  // A collective, which returns a symmetric tensor. A CPU has no index.
  bool supportsTensorAlloc(c10::DeviceIndex device) override { return device < 0; }
  at::Tensor allocateTensor(long count, at::TensorOptions options) override {
    const auto memory = std::make_shared<SymmetricBuffer>();
    const at::ScalarType type = options.dtype().toScalarType();
    Request request(Type::UNKNOWN, "allocate");
    request.is_async = false;
    run(request, {}, {}, [=](const Call& call) {
      TORCH_CHECK(count >= 0 && options.device().is_cpu(), "only a CPU tensor can be allocated");
      const std::optional<DType> dtype = dtype_for(type);
      *memory = dtype ? call.comm.allocate(count, *dtype)
                      : call.comm.allocate(count * at::elementSize(type),
                                           opaque_dtype(c10::toString(type)));
    });
    return at::from_blob(memory->buffer().data(), {count}, [memory](void* /*data*/) {}, options);
  }

  // Coalesced calls still start at once. The only effect is that one Work represents them all.
  void startCoalescing() override {
    batch_.clear();
    batcher_ = std::this_thread::get_id();
  }

  Result endCoalescing() override {
    TORCH_CHECK(batcher_.exchange({}) == std::this_thread::get_id(), "coalescing has not started");
    auto work = session_->make_work({Type::COALESCED, nullptr}, {}, {});
    Work::follow(work, std::exchange(batch_, {}));
    return work;
  }

  Result allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (tensors.size() == 1 && tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
    return run(
        {Type::ALLREDUCE, "all_reduce", options}, tensors, tensors,
        [op = options.reduceOp](const Call& call) { all_reduce(call, only(call.outputs), op); });
  }

  Result allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run({Type::_ALLREDUCE_SPARSE, "sparse_all_reduce", options}, tensors, tensors,
               [op = options.reduceOp](const Call& call) {
                 all_reduce_sparse(call.comm, only(call.outputs), op, call.executor);
               });
  }

  Result allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override {
    return run({Type::ALLREDUCE_COALESCED, "all_reduce", options}, tensors, tensors,
               [op = options.reduceOp](const Call& call) {
                 const Tensors& all = call.outputs;
                 if (all.size() == 1) return all_reduce(call, all[0], op);
                 // Joined, tensors of different sizes would look alike.
                 std::string sizes = "sizes";
                 for (const at::Tensor& tensor : all) sizes += " " + std::to_string(tensor.numel());
                 all_reduce(call.with_label(sizes), call.staging.joined_out(all), op);
               });
  }

  Result reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return run({Type::REDUCE, "reduce", options}, tensors, tensors,
               [root = root_of(options), reduction = options.reduceOp](const Call& call) {
                 const at::Tensor& tensor = only(call.outputs);
                 const Reduce how(call, reduction, tensor,
                                  root == call.comm.rank() ? tensor : at::Tensor());
                 const ConstBuffer in = how.in(tensor, how.out().data());
                 how.run([&](const Buffer& out, Op op, const Executor& executor) {
                   call.comm.reduce(in, out, root, op, executor);
                 });
               });
  }

  Result broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run({Type::BROADCAST, "broadcast", options}, tensors, tensors,
               [root = root_of(options)](const Call& call) {
                 // The root's tensor may be one that cannot be written, such as an expanded one.
                 const at::Tensor& tensor = only(call.outputs);
                 const bool is_root = root == call.comm.rank();
                 call.comm.broadcast(call.staging.out(is_root ? tensor.contiguous() : tensor), root,
                                     call.executor.with_shape(tensor.sizes()));
               });
  }

  Result allgather(TensorLists& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    return all_gather_lists({Type::ALLGATHER, "all_gather", options}, outputs, inputs);
  }

  // In this call, the outputs are indexed by rank, and then by tensor.
  Result allgather_coalesced(TensorLists& by_rank, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override {
    TensorLists outputs(inputs.size());
    for (const Tensors& tensors : by_rank) {
      outputs.resize(std::max(outputs.size(), tensors.size()));
      for (size_t index = 0; index < tensors.size(); ++index)
        outputs[index].push_back(tensors[index]);
    }
    return all_gather_lists({Type::ALLGATHER_COALESCED, "all_gather", options}, outputs, inputs);
  }

  Result _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  Result allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override {
    return for_pairs({Type::_ALLGATHER_BASE, "all_gather", options}, outputs, inputs,
                     [](const Call& call, const at::Tensor& input, const at::Tensor& output) {
                       const Buffer out = call.staging.out(output);
                       const size_t own = out.bytes() / call.comm.size() * call.comm.rank();
                       call.comm.all_gather(
                           call.staging.in(input, static_cast<std::byte*>(out.data()) + own), out,
                           call.executor);
                     });
  }

  Result gather(TensorLists& outputs, Tensors& inputs,
                const c10d::GatherOptions& options) override {
    return run({Type::GATHER, "gather", options}, inputs, flatten(outputs),
               [root = root_of(options)](const Call& call) {
                 const std::vector<Buffer> out = call.staging.out(call.outputs);
                 call.comm.gather(call.staging.in(only(call.inputs)), out, root, call.executor);
               });
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
  Result gather_single(at::Tensor& output, at::Tensor& input,
                       const c10d::GatherOptions& options) override {
    const bool is_root = options.rootRank == rank_;
    return run({Type::GATHER, "gather", options}, {input}, is_root ? Tensors{output} : Tensors(),
               [root = root_of(options)](const Call& call) {
                 const Buffer out =
                     call.outputs.empty() ? Buffer() : call.staging.out(call.outputs[0]);
                 call.comm.gather(call.staging.in(call.inputs[0]), out, root, call.executor);
               });
  }
#endif

  Result scatter(Tensors& outputs, TensorLists& inputs,
                 const c10d::ScatterOptions& options) override {
    return run({Type::SCATTER, "scatter", options}, flatten(inputs), outputs,
               [root = root_of(options)](const Call& call) {
                 const Buffer out = call.staging.out(only(call.outputs));
                 const std::vector<ConstBuffer> in = call.staging.in(call.inputs);
                 call.comm.scatter(in, out, root, call.executor);
               });
  }

  Result reduce_scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceScatterOptions& options) override {
    Request request(Type::REDUCE_SCATTER, "reduce_scatter", options);
    request.calls = std::max(outputs.size(), inputs.size());
    return run(request, flatten(inputs), outputs,
               [lists = Lists(inputs), reduction = options.reduceOp](const Call& call) {
                 TORCH_CHECK(call.outputs.size() == lists.size(),
                             "each output needs one list of inputs");
                 const Tensors blocks = lists.pick(call.index, call.inputs);
                 const Reduce how(call, reduction, blocks, call.outputs[call.index]);
                 std::vector<ConstBuffer> in;
                 for (const at::Tensor& block : blocks) in.push_back(how.in(block));
                 how.run([&](const Buffer& out, Op op, const Executor& executor) {
                   call.comm.reduce_scatter(in, out, op, executor);
                 });
               });
  }

  Result _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  Result reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override {
    return for_pairs({Type::_REDUCE_SCATTER_BASE, "reduce_scatter", options}, outputs, inputs,
                     [reduction = options.reduceOp](const Call& call, const at::Tensor& input,
                                                    const at::Tensor& output) {
                       const Reduce how(call, reduction, input, output);
                       // For an in-place call, the output is this rank's block of the input, which
                       // then starts here.
                       const auto start = reinterpret_cast<uintptr_t>(how.out().data()) -
                                          (how.out().bytes() * call.comm.rank());
                       const ConstBuffer in = how.in(input, reinterpret_cast<const void*>(start));
                       how.run([&](const Buffer& out, Op op, const Executor& executor) {
                         call.comm.reduce_scatter(in, out, op, executor);
                       });
                     });
  }

  Result alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                       std::vector<int64_t>& input_rows,
                       const c10d::AllToAllOptions& options) override {
    return run({Type::ALLTOALL_BASE, "all_to_all", options}, {input}, {output},
               [output_rows, input_rows, size = size_](const Call& call) {
                 const at::Tensor& to = call.outputs[0];
                 const at::Tensor& from = call.inputs[0];
                 const auto out = blocks_of(call.staging.out(to), to, output_rows, size);
                 const auto in = blocks_of(call.staging.in(from), from, input_rows, size);
                 call.comm.all_to_all(in, out, call.executor);
               });
  }

  Result alltoall(Tensors& outputs, Tensors& inputs,
                  const c10d::AllToAllOptions& options) override {
    return run({Type::ALLTOALL, "all_to_all", options}, inputs, outputs, [](const Call& call) {
      const std::vector<Buffer> out = call.staging.out(call.outputs);
      const std::vector<ConstBuffer> in = call.staging.in(call.inputs);
      call.comm.all_to_all(in, out, call.executor);
    });
  }

  Result barrier(const c10d::BarrierOptions& options) override {
    return run({Type::BARRIER, "barrier", options}, {}, {},
               [](const Call& call) { call.comm.barrier(call.executor); });
  }

  // As on Gloo, only rank 0 keeps this time-out, and it names the absent ranks. Messages do not
  // queue behind a collective that is stuck.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    constexpr int kTag = std::numeric_limits<int>::max() - (1 << 16);
    std::vector<Transfer> arrivals;
    std::vector<Transfer> releases;
    for (int peer = rank_ == 0 ? 1 : 0; peer < (rank_ == 0 ? size_ : 1); ++peer) {
      (rank_ == 0 ? arrivals : releases).push_back(Transfer::recv({}, peer, kTag));
      (rank_ == 0 ? releases : arrivals).push_back(Transfer::send({}, peer, kTag));
    }
    ++requests_;
    const std::chrono::milliseconds usual = session_->group().timeout;
    session_->exchange(arrivals,
                       rank_ == 0 && options.timeout.count() >= 0 ? options.timeout : usual);
    session_->exchange(releases, usual);
  }

  Result send(Tensors& tensors, int target, int tag) override {
    return note(session_->transfer({Type::SEND, "send"}, tensors, [&](const Call& call) {
      return call.comm.send(call.staging.in(tensors[0]), target, tag, call.executor);
    }));
  }

  Result recv(Tensors& tensors, int source, int tag) override {
    return receive({Type::RECV, "recv"}, tensors, source, tag);
  }

  Result recvAnysource(Tensors& tensors, int tag) override {
    return receive({Type::RECVANYSOURCE, "recvAnySource"}, tensors, any_source, tag);
  }

 protected:
  // A backend of the same class, not yet connected.
  virtual c10::intrusive_ptr<Backend> make_like(const c10::intrusive_ptr<c10d::Store>& store,
                                                int rank, int size,
                                                const unisono::Options& options) const {
    return c10::make_intrusive<Backend>(store, rank, size, options);
  }

  const c10::intrusive_ptr<c10d::Store>& store() const { return store_; }

 private:
  // Finds a list of tensors again, after flatten().
  class Lists {
   public:
    explicit Lists(const TensorLists& lists) {
      for (const Tensors& list : lists) starts_.push_back(starts_.back() + std::ssize(list));
    }

    size_t size() const { return starts_.size() - 1; }
    Tensors pick(size_t index, const Tensors& all) const {
      return {all.begin() + starts_[index], all.begin() + starts_[index + 1]};
    }

   private:
    std::vector<ptrdiff_t> starts_{0};
  };

  struct Registry {
    std::mutex mutex;
    std::vector<std::weak_ptr<Session>> sessions;
  };

  static Registry& registry() {
    static auto* const instance = new Registry();
    return *instance;
  }

  c10::intrusive_ptr<Backend> connected(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                        int size, const unisono::Options& options) {
    auto backend = make_like(store, rank, size, options);
    backend->connect();
    return backend;
  }

  static std::shared_ptr<Session> open(const char* name, std::chrono::milliseconds timeout) {
    auto session = std::make_shared<Session>(name, timeout);
    const std::scoped_lock lock(registry().mutex);
    std::erase_if(registry().sessions, [](const auto& weak) { return weak.expired(); });
    registry().sessions.push_back(session);
    return session;
  }

  Result note(c10::intrusive_ptr<Work> work) {
    ++requests_;
    if (batcher_ == std::this_thread::get_id()) batch_.push_back(work);
    return work;
  }

  template <class Body>
  Result run(const Request& request, const Tensors& inputs, Tensors outputs, Body body) {
    return note(session_->collective(request, inputs, std::move(outputs), std::move(body)));
  }

  template <class Body>
  Result for_pairs(Request request, const Tensors& outputs, const Tensors& inputs, Body body) {
    request.calls = std::max(outputs.size(), inputs.size());
    return run(request, inputs, outputs, [body = std::move(body)](const Call& call) {
      TORCH_CHECK(call.outputs.size() == call.inputs.size(), "each input needs one output");
      body(call, call.inputs[call.index], call.outputs[call.index]);
    });
  }

  template <class Settings>
  static int root_of(const Settings& options) {
    return static_cast<int>(options.rootRank);
  }

  static void all_reduce(const Call& call, const at::Tensor& tensor,
                         const c10d::ReduceOp& reduction) {
    const Reduce how(call, reduction, call.outputs, tensor);
    const ConstBuffer in = how.changes_input() ? how.in(tensor) : how.out();
    how.run([&](const Buffer& out, Op op, const Executor& executor) {
      call.comm.all_reduce(in, out, op, executor);
    });
  }

  Result all_gather_lists(Request request, const TensorLists& outputs, const Tensors& inputs) {
    request.calls = inputs.size();
    return run(request, inputs, flatten(outputs), [lists = Lists(outputs)](const Call& call) {
      TORCH_CHECK(lists.size() == call.inputs.size(), "each input needs one list of outputs");
      const std::vector<Buffer> out = call.staging.out(lists.pick(call.index, call.outputs));
      const int rank = call.comm.rank();
      const void* own = rank < std::ssize(out) ? out[rank].data() : nullptr;
      call.comm.all_gather(call.staging.in(call.inputs[call.index], own), out, call.executor);
    });
  }

  Result receive(const Request& request, Tensors& tensors, int source, int tag) {
    return note(session_->transfer(request, tensors, [&](const Call& call) {
      // As on Gloo, the tensor may be larger than the message.
      return call.comm.recv_up_to(call.staging.out(tensors[0]), call.staging.received_count(),
                                  source, tag, call.executor);
    }));
  }

  static Tensors flatten(const TensorLists& lists) {
    Tensors all;
    for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
    return all;
  }

  // With no `rows`, the first dimension is divided evenly.
  template <class B>
  static std::vector<B> blocks_of(B whole, const at::Tensor& tensor, std::vector<int64_t> rows,
                                  int size) {
    const int64_t all_rows = tensor.dim() == 0 ? 1 : tensor.size(0);
    if (rows.empty()) rows.assign(size, all_rows / size);
    TORCH_CHECK(std::ssize(rows) == size && std::ranges::min(rows) >= 0 &&
                    std::reduce(rows.begin(), rows.end()) == all_rows,
                "the split sizes ", c10::IntArrayRef(rows), " do not divide a first dimension of ",
                all_rows, " among ", size, " ranks");
    const size_t row = all_rows == 0 ? 0 : whole.count() / all_rows;
    std::vector<B> blocks;
    size_t start = 0;
    for (const int64_t count : rows) {
      blocks.push_back(whole.slice(start * row, count * row));
      start += count;
    }
    return blocks;
  }

  c10::intrusive_ptr<c10d::Store> store_;
  unisono::Options options_;
  std::shared_ptr<Session> session_;
  Communicator survivors_;  // of a shrink whose list was incomplete, for the next try
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  std::string handle_ = c10::str("unisono:", std::random_device()(), "-", std::random_device()());
  std::set<int64_t> uuids_;
#endif
  std::atomic<uint64_t> requests_{0};
  std::atomic<std::thread::id> batcher_;  // the one thread that may touch `batch_`
  std::vector<c10::intrusive_ptr<Work>> batch_;
};

}  // namespace unisono::pytorch
