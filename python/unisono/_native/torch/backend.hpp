// Each of c10d's collectives, as calls on a Communicator.
#pragma once

#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "session.hpp"
#include "sparse.hpp"

namespace unisono::pytorch {

class Backend final : public c10d::Backend {
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Result = c10::intrusive_ptr<c10d::Work>;
  using Type = c10d::OpType;

 public:
  Backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
          std::chrono::milliseconds timeout)
      : c10d::Backend(rank, size), session_(open(store, rank, size, timeout)) {
    init();
  }

  // Ends the pending calls of every backend at exit. The wait is bounded because an exit handler
  // cannot tell sys.exit(1) from a normal end.
  static void drain_all(bool in_trouble) {
    using namespace std::chrono_literals;
    const auto live = (std::scoped_lock(registry().mutex), registry().sessions);
    for (const auto& weak : live) {
      if (const auto session = weak.lock()) session->drain(in_trouble ? 0s : 5s, 1s);
    }
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "unisono"; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>("unisono", session_->timeout());
  }
  void setTimeout(std::chrono::milliseconds timeout) override { session_->set_timeout(timeout); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return requests_; }
  void waitForPendingWorks() override { session_->drain(kUnbounded, kUnbounded); }
  void shutdown() override { session_->close(); }
  void abort() override {
    if (const auto comm = session_->communicator()) comm->abort();
  }

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    return merge(store, options, static_cast<int>(own - ranks.begin()),
                 static_cast<int>(ranks.size()));
  }
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override {
    return c10::make_intrusive<Backend>(store, rank, size, options->timeout);
  }

  // Coalesced calls still start at once. The only effect is that one Work represents them all.
  void startCoalescing() override {
    batch_ = c10::make_intrusive<Work>(rank_, Type::COALESCED, nullptr, Tensors(), Tensors());
    batcher_ = std::this_thread::get_id();
  }
  Result endCoalescing() override {
    TORCH_CHECK(batcher_.exchange({}) == std::this_thread::get_id(), "coalescing has not started");
    session_->track(batch_);
    return std::move(batch_);
  }

  Result allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (tensors.size() == 1 && tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
    return run({Type::ALLREDUCE, "unisono:all_reduce", options}, tensors, tensors,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t) {
                 return all_reduce(comm, staging, only(tensors), options.reduceOp, executor);
               });
  }

  Result allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    Request request(Type::_ALLREDUCE_SPARSE, "unisono:sparse_all_reduce", options);
    request.must_block = true;
    return run(request, tensors, tensors,
               [&](Communicator& comm, Staging&, Executor executor, size_t) {
                 all_reduce_sparse(comm, only(tensors), options.reduceOp, executor);
                 return Future();
               });
  }

  Result allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override {
    return run({Type::ALLREDUCE_COALESCED, "unisono:all_reduce", options}, tensors, tensors,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t) {
                 const at::Tensor all =
                     tensors.size() == 1 ? tensors[0] : staging.joined_out(tensors);
                 return all_reduce(comm, staging, all, options.reduceOp, executor);
               });
  }

  Result reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return run({Type::REDUCE, "unisono:reduce", options}, tensors, tensors,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t) {
                 const at::Tensor& tensor = only(tensors);
                 const Op op = op_for(options.reduceOp, tensor);
                 const Buffer out = options.rootRank == rank_ ? staging.out(tensor) : Buffer();
                 return comm.reduce(
                     staging.in(Staging::scaled(tensor, options.reduceOp), out.data()), out,
                     static_cast<int>(options.rootRank), op, executor);
               });
  }

  Result broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run({Type::BROADCAST, "unisono:broadcast", options}, tensors, tensors,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t) {
                 // The root's tensor may be one that cannot be written, such as an expanded one.
                 const at::Tensor& tensor = only(tensors);
                 const bool is_root = options.rootRank == rank_;
                 return comm.broadcast(staging.out(is_root ? tensor.contiguous() : tensor),
                                       static_cast<int>(options.rootRank), executor);
               });
  }

  Result allgather(TensorLists& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    return all_gather_lists({Type::ALLGATHER, "unisono:all_gather", options}, outputs, inputs);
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
    return all_gather_lists({Type::ALLGATHER_COALESCED, "unisono:all_gather", options}, outputs,
                            inputs);
  }

  Result _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  Result allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override {
    return for_pairs({Type::_ALLGATHER_BASE, "unisono:all_gather", options}, outputs, inputs,
                     [&](Communicator& comm, Staging& staging, Executor executor, size_t index) {
                       const Buffer out = staging.out(outputs[index]);
                       const auto* own =
                           static_cast<std::byte*>(out.data()) + (out.bytes() / size_ * rank_);
                       return comm.all_gather(staging.in(inputs[index], own), out, executor);
                     });
  }

  Result gather(TensorLists& outputs, Tensors& inputs,
                const c10d::GatherOptions& options) override {
    const Tensors blocks = flatten(outputs);
    return run({Type::GATHER, "unisono:gather", options}, inputs, blocks,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t) {
                 const bool is_root = options.rootRank == rank_;
                 if (is_root) check_blocks(blocks, only(inputs));
                 const Buffer out = is_root ? staging.out(staging.joined_out(blocks)) : Buffer();
                 return comm.gather(staging.in(only(inputs)), out,
                                    static_cast<int>(options.rootRank), executor);
               });
  }

  Result scatter(Tensors& outputs, TensorLists& inputs,
                 const c10d::ScatterOptions& options) override {
    const Tensors blocks = flatten(inputs);
    return run({Type::SCATTER, "unisono:scatter", options}, blocks, outputs,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t) {
                 const bool is_root = options.rootRank == rank_;
                 if (is_root) check_blocks(blocks, only(outputs));
                 const Buffer out = staging.out(only(outputs));
                 return comm.scatter(is_root ? staging.in(Staging::joined(blocks)) : ConstBuffer(),
                                     out, static_cast<int>(options.rootRank), executor);
               });
  }

  Result reduce_scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceScatterOptions& options) override {
    Request request(Type::REDUCE_SCATTER, "unisono:reduce_scatter", options);
    request.calls = std::max(outputs.size(), inputs.size());
    return run(request, flatten(inputs), outputs,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t index) {
                 TORCH_CHECK(outputs.size() == inputs.size(),
                             "each output needs one list of inputs");
                 const Op op = op_for(options.reduceOp, outputs[index]);
                 const Buffer out = staging.out(outputs[index]);
                 Tensors blocks = inputs[index];
                 for (at::Tensor& block : blocks) block = Staging::scaled(block, options.reduceOp);
                 const std::vector<ConstBuffer> in = staging.in(blocks);
                 return comm.reduce_scatter(in, out, op, executor);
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
    return for_pairs(
        {Type::_REDUCE_SCATTER_BASE, "unisono:reduce_scatter", options}, outputs, inputs,
        [&](Communicator& comm, Staging& staging, Executor executor, size_t index) {
          const Op op = op_for(options.reduceOp, outputs[index]);
          const Buffer out = staging.out(outputs[index]);
          // For an in-place call, the output is this rank's block of the input, which then starts
          // here.
          const auto start = reinterpret_cast<uintptr_t>(out.data()) - (out.bytes() * rank_);
          const ConstBuffer in = staging.in(Staging::scaled(inputs[index], options.reduceOp),
                                            reinterpret_cast<const void*>(start));
          return comm.reduce_scatter(in, out, op, executor);
        });
  }

  Result alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                       std::vector<int64_t>& input_rows,
                       const c10d::AllToAllOptions& options) override {
    return run({Type::ALLTOALL_BASE, "unisono:all_to_all", options}, {input}, {output},
               [&](Communicator& comm, Staging& staging, Executor executor, size_t) {
                 const auto out = blocks_of(staging.out(output), output, output_rows);
                 const auto in = blocks_of(staging.in(input), input, input_rows);
                 return comm.all_to_all(in, out, executor);
               });
  }

  Result alltoall(Tensors& outputs, Tensors& inputs,
                  const c10d::AllToAllOptions& options) override {
    return run({Type::ALLTOALL, "unisono:all_to_all", options}, inputs, outputs,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t) {
                 const std::vector<Buffer> out = staging.out(outputs);
                 const std::vector<ConstBuffer> in = staging.in(inputs);
                 return comm.all_to_all(in, out, executor);
               });
  }

  Result barrier(const c10d::BarrierOptions& options) override {
    return run({Type::BARRIER, "unisono:barrier", options}, {}, {},
               [](Communicator& comm, Staging&, Executor executor, size_t) {
                 return comm.barrier(executor);
               });
  }

  // An ordinary barrier already names the ranks that do not arrive.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    barrier(options)->wait();
  }

  Result send(Tensors& tensors, int target, int tag) override {
    return run({Type::SEND, "unisono:send"}, tensors, tensors,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t) {
                 return comm.send(staging.in(only(tensors)), target, tag, executor);
               });
  }

  Result recv(Tensors& tensors, int source, int tag) override {
    return receive({Type::RECV, "unisono:recv"}, tensors, source, tag);
  }

  Result recvAnysource(Tensors& tensors, int tag) override {
    return receive({Type::RECVANYSOURCE, "unisono:recvAnySource"}, tensors, any_source, tag);
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::vector<std::weak_ptr<Session>> sessions;
  };

  static Registry& registry() {
    static auto* const instance = new Registry();
    return *instance;
  }

  static std::shared_ptr<Session> open(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                       int size, std::chrono::milliseconds timeout) {
    auto session = std::make_shared<Session>(store, rank, size, timeout);
    const std::scoped_lock lock(registry().mutex);
    std::erase_if(registry().sessions, [](const auto& weak) { return weak.expired(); });
    registry().sessions.push_back(session);
    return session;
  }

  template <class Body>
  Result run(const Request& request, const Tensors& inputs, Tensors outputs, const Body& body) {
    ++requests_;
    auto work = session_->run(request, inputs, std::move(outputs), body);
    if (batcher_ == std::this_thread::get_id()) batch_->add(work);
    return work;
  }

  template <class Body>
  Result for_pairs(Request request, const Tensors& outputs, const Tensors& inputs,
                   const Body& body) {
    request.calls = std::max(outputs.size(), inputs.size());
    return run(request, inputs, outputs,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t index) {
                 TORCH_CHECK(outputs.size() == inputs.size(), "each input needs one output");
                 return body(comm, staging, executor, index);
               });
  }

  static Future all_reduce(Communicator& comm, Staging& staging, const at::Tensor& tensor,
                           const c10d::ReduceOp& reduction, Executor executor) {
    const Op op = op_for(reduction, tensor);
    const Buffer out = staging.out(tensor);
    const bool is_scaled = reduction.op_ == c10d::ReduceOp::PREMUL_SUM;
    return comm.all_reduce(is_scaled ? staging.in(Staging::scaled(tensor, reduction)) : out, out,
                           op, executor);
  }

  Result all_gather_lists(Request request, const TensorLists& outputs, const Tensors& inputs) {
    request.calls = inputs.size();
    return run(request, inputs, flatten(outputs),
               [&](Communicator& comm, Staging& staging, Executor executor, size_t index) {
                 TORCH_CHECK(outputs.size() == inputs.size(),
                             "each input needs one list of outputs");
                 const std::vector<Buffer> out = staging.out(outputs[index]);
                 const void* own = rank_ < std::ssize(out) ? out[rank_].data() : nullptr;
                 return comm.all_gather(staging.in(inputs[index], own), out, executor);
               });
  }

  Result receive(const Request& request, Tensors& tensors, int source, int tag) {
    return run(request, tensors, tensors,
               [&](Communicator& comm, Staging& staging, Executor executor, size_t) {
                 return comm.recv(staging.out(only(tensors)), source, tag, executor);
               });
  }

  static Tensors flatten(const TensorLists& lists) {
    Tensors all;
    for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
    return all;
  }

  void check_blocks(const Tensors& blocks, const at::Tensor& own) const {
    TORCH_CHECK(std::ssize(blocks) == size_, "the root's list has ", blocks.size(), " tensors for ",
                size_, " ranks");
    for (const at::Tensor& block : blocks) {
      TORCH_CHECK(block.numel() == own.numel(), "the root's list has a tensor of ", block.numel(),
                  " elements, and its own tensor has ", own.numel());
    }
  }

  // With no `rows`, the first dimension is divided evenly.
  template <class B>
  std::vector<B> blocks_of(B whole, const at::Tensor& tensor, std::vector<int64_t> rows) const {
    const int64_t all_rows = tensor.dim() == 0 ? 1 : tensor.size(0);
    if (rows.empty()) rows.assign(size_, all_rows / size_);
    TORCH_CHECK(std::ssize(rows) == size_ && std::ranges::min(rows) >= 0 &&
                    std::reduce(rows.begin(), rows.end()) == all_rows,
                "the split sizes ", c10::IntArrayRef(rows), " do not divide a first dimension of ",
                all_rows, " among ", size_, " ranks");
    const size_t row = all_rows == 0 ? 0 : whole.count() / all_rows;
    std::vector<B> blocks;
    size_t start = 0;
    for (const int64_t count : rows) {
      blocks.push_back(whole.slice(start * row, count * row));
      start += count;
    }
    return blocks;
  }

  std::shared_ptr<Session> session_;
  std::atomic<uint64_t> requests_{0};
  std::atomic<std::thread::id> batcher_;  // the one thread that may touch `batch_`
  c10::intrusive_ptr<Work> batch_;
};

}  // namespace unisono::pytorch
