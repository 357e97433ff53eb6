// Each of c10d's collectives, as calls on a Communicator.
#pragma once

#include <torch/version.h>

#include <limits>
#include <numeric>
#include <set>

#include "lists.hpp"
#include "member.hpp"
#include "reduction.hpp"
#include "sparse.hpp"

namespace unisono::pytorch {

class Backend : public Member {
 protected:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Result = c10::intrusive_ptr<c10d::Work>;
  using Type = c10d::OpType;

  // Whether an output may overwrite an earlier one in the same memory.
  virtual bool may_lose_results() const { return false; }

 public:
  using Member::Member;

  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return requests_; }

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
    auto work = session().make_work({Type::COALESCED, nullptr}, {}, {});
    Work::follow(work, std::exchange(batch_, {}));
    return work;
  }

  Result allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (!tensors.empty() && tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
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
    Request request = for_each_of(
        tensors.size(), {Type::ALLREDUCE_COALESCED, "all_reduce", options}, compare_all_reduce);
    request.takes_aliases = true;  // aliases of one element get the same result
    const bool joins = are_worth_joining(tensors);
    if (joins) request.calls = 1;
    return run(request, tensors, tensors, [joins, op = options.reduceOp](const Call& call) {
      all_reduce(call, joins ? call.staging.joined_out(call.outputs) : call.outputs[call.index],
                 op);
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
               [root = root_of(options), index = options.rootTensor](const Call& call) {
                 TORCH_CHECK(index == 0, "rootTensor is ", index, ", but a rank has one tensor");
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
    return for_pairs(
        {Type::_ALLGATHER_BASE, "all_gather", options}, compare_all_gather, outputs, inputs,
        [](const Call& call, const at::Tensor& input, const at::Tensor& output) {
          const Buffer out = call.staging.out(output);
          const size_t own = out.bytes() / call.comm.size() * call.comm.rank();
          call.comm.all_gather(call.staging.in(input, static_cast<std::byte*>(out.data()) + own),
                               out, call.executor);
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
    const Request request = for_each_of(std::max(outputs.size(), inputs.size()),
                                        {Type::REDUCE_SCATTER, "reduce_scatter", options},
                                        CheckReduceScatter{options.reduceOp});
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
    return for_pairs({Type::_REDUCE_SCATTER_BASE, "reduce_scatter", options},
                     CheckReduceScatter{options.reduceOp}, outputs, inputs,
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
    const std::chrono::milliseconds usual = session().group().timeout;
    session().exchange(arrivals,
                       rank_ == 0 && options.timeout.count() >= 0 ? options.timeout : usual);
    session().exchange(releases, usual);
  }

  Result send(Tensors& tensors, int target, int tag) override {
    return note(session().transfer({Type::SEND, "send"}, tensors, [&](const Call& call) {
      return call.comm.send(call.staging.in(tensors[0]), target, tag, call.executor);
    }));
  }

  Result recv(Tensors& tensors, int source, int tag) override {
    return receive({Type::RECV, "recv"}, tensors, source, tag);
  }

  Result recvAnysource(Tensors& tensors, int tag) override {
    return receive({Type::RECVANYSOURCE, "recvAnySource"}, tensors, any_source, tag);
  }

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

  c10::intrusive_ptr<Member> make_like(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                       int size, const unisono::Options& options) const override {
    return c10::make_intrusive<Backend>(store, rank, size, options);
  }

  Result note(c10::intrusive_ptr<Work> work) {
    ++requests_;
    if (batcher_ == std::this_thread::get_id()) batch_.push_back(work);
    return work;
  }

  template <class Body>
  Result run(Request request, const Tensors& inputs, Tensors outputs, Body body) {
    request.takes_aliases |= may_lose_results();
    return note(session().collective(request, inputs, std::move(outputs), std::move(body)));
  }

  template <class Compare, class Body>
  Result for_pairs(Request request, const Compare& compare, const Tensors& outputs,
                   const Tensors& inputs, Body body) {
    request = for_each_of(std::max(outputs.size(), inputs.size()), request, compare);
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
    const Reduce how(call, reduction, tensor, tensor);
    const ConstBuffer in = how.changes_input() ? how.in(tensor) : how.out();
    how.run([&](const Buffer& out, Op op, const Executor& executor) {
      call.comm.all_reduce(in, out, op, executor);
    });
  }

  // Compares the lists, and tries the op on each type that the first call would not try.
  struct CheckReduceScatter {
    void operator()(const Call& call) const {
      compare_reduce_scatter(call);
      std::set<at::ScalarType> types;
      for (const at::Tensor& input : call.inputs) {
        if (!types.insert(input.scalar_type()).second || types.size() == 1) continue;
        Staging staging;
        all_reduce({call.comm, staging, call.executor, call.inputs, call.outputs},
                   at::zeros({1}, input.options()), reduction);
      }
    }

    c10d::ReduceOp reduction;
  };

  // For large tensors, two copies cost more than a call for each.
  static bool are_worth_joining(const Tensors& tensors) {
    constexpr size_t kLeastApart = 256 << 10;
    size_t bytes = 0;
    for (const at::Tensor& tensor : tensors)
      bytes += tensor.defined() ? tensor.numel() * tensor.itemsize() : 0;
    return tensors.size() > 1 && bytes <= kLeastApart * tensors.size();
  }

  // Gives the request a call for each of its tensors.
  template <class Compare>
  static Request for_each_of(size_t count, Request request, const Compare& compare) {
    request.calls = count;
    if (count != 1) request.compare = compare;
    return request;
  }

  Result all_gather_lists(Request request, const TensorLists& outputs, const Tensors& inputs) {
    request = for_each_of(inputs.size(), request, compare_all_gather);
    return run(request, inputs, flatten(outputs), [lists = Lists(outputs)](const Call& call) {
      TORCH_CHECK(lists.size() == call.inputs.size(), "each input needs one list of outputs");
      const std::vector<Buffer> out = call.staging.out(lists.pick(call.index, call.outputs));
      const int rank = call.comm.rank();
      const void* own = rank < std::ssize(out) ? out[rank].data() : nullptr;
      call.comm.all_gather(call.staging.in(call.inputs[call.index], own), out, call.executor);
    });
  }

  Result receive(const Request& request, Tensors& tensors, int source, int tag) {
    return note(session().transfer(request, tensors, [&](const Call& call) {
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

  std::atomic<uint64_t> requests_{0};
  std::atomic<std::thread::id> batcher_;  // the one thread that may touch `batch_`
  std::vector<c10::intrusive_ptr<Work>> batch_;
};

}  // namespace unisono::pytorch
