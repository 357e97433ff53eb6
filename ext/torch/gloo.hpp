// The backend in Gloo's place, under UNISONO_GLOO. unisono/_gloo.py puts it there.
#pragma once

#include "backend.hpp"

namespace unisono::pytorch {

// Runs the calls on CPU tensors. A real Gloo gets the rest, and the forms that take one tensor from
// each of a rank's several devices.
class GlooStandIn final : public Backend {
 public:
  // What it needs of PyTorch's Gloo, which only Python can reach. Set once.
  struct Makers {
    std::function<c10::intrusive_ptr<Options>()> options;
    std::function<c10::intrusive_ptr<c10d::Backend>(c10::intrusive_ptr<c10d::Store>, int rank,
                                                    int size, c10::intrusive_ptr<Options>)>
        backend;
  };

  static Makers& makers() {
    static auto* const instance = new Makers();
    return *instance;
  }

  GlooStandIn(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
              const unisono::Options& options, c10::intrusive_ptr<Options> gloo_options)
      : Backend(store, rank, size, options, "gloo"), gloo_options_(std::move(gloo_options)) {
    gloo_options_->timeout = options.timeout;
  }

  // Gloo joins its threads, which may be waiting for the GIL to free a tensor.
  ~GlooStandIn() override {
    const python::WithoutGil released;
    real_.reset();
  }

  // Connects, unless it sees a rank that waits in the real Gloo.
  void connect_or_find_gloo() {
    const auto search = std::make_shared<Search>(store(), rank_, size_);
    try {
      connect("", [weak = std::weak_ptr(search)] {
        const std::shared_ptr<Search> ongoing = weak.lock();
        return ongoing && ongoing->step();
      });
    } catch (const c10::DistError&) {
      // Another rank may have seen it first, and ended this one's wait.
      TORCH_CHECK_WITH(
          DistBackendError, !search->step(/*at_once=*/true),
          "unisono: UNISONO_GLOO is on for rank ", rank_, ", but rank ", search->found.load(),
          " uses the real Gloo. Install Unisono and set the variable on every rank, or on none");
      throw;
    }
  }

  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_options_; }
  void setTimeout(std::chrono::milliseconds timeout) override {
    Backend::setTimeout(gloo_options_->timeout = timeout);
    if (has_real_) real_->setTimeout(timeout);
  }

  // Gloo's barrier also waits for the calls before it.
  Result barrier(const c10d::BarrierOptions& options) override {
    if (has_real_) real_->barrier(options)->wait();
    return Backend::barrier(options);
  }

#define UNISONO_ROUTE(call, Settings, takes)                                                 \
  Result call(Tensors& tensors, const c10d::Settings& options) override {                    \
    return takes(tensors) ? Backend::call(tensors, options) : real().call(tensors, options); \
  }
  UNISONO_ROUTE(allreduce, AllreduceOptions, is_one_of_ours)
  UNISONO_ROUTE(allreduce_sparse, AllreduceOptions, is_one_of_ours)
  UNISONO_ROUTE(allreduce_coalesced, AllreduceCoalescedOptions, is_ours)
  UNISONO_ROUTE(broadcast, BroadcastOptions, is_one_of_ours)
  UNISONO_ROUTE(reduce, ReduceOptions, is_ours)
#undef UNISONO_ROUTE

// NOLINTBEGIN(bugprone-macro-parentheses)
#define UNISONO_ROUTE(call, Out, In, Settings)                            \
  Result call(Out& out, In& in, const c10d::Settings& options) override { \
    return is_ours(out) && is_ours(in) ? Backend::call(out, in, options)  \
                                       : real().call(out, in, options);   \
  }
  // NOLINTEND(bugprone-macro-parentheses)
  UNISONO_ROUTE(allgather_coalesced, TensorLists, Tensors, AllgatherOptions)
  UNISONO_ROUTE(_allgather_base, at::Tensor, at::Tensor, AllgatherOptions)
  UNISONO_ROUTE(allgather_into_tensor_coalesced, Tensors, Tensors, AllgatherOptions)
  UNISONO_ROUTE(gather, TensorLists, Tensors, GatherOptions)
  UNISONO_ROUTE(scatter, Tensors, TensorLists, ScatterOptions)
  UNISONO_ROUTE(reduce_scatter, Tensors, TensorLists, ReduceScatterOptions)
  UNISONO_ROUTE(_reduce_scatter_base, at::Tensor, at::Tensor, ReduceScatterOptions)
  UNISONO_ROUTE(reduce_scatter_tensor_coalesced, Tensors, Tensors, ReduceScatterOptions)
  UNISONO_ROUTE(alltoall, Tensors, Tensors, AllToAllOptions)
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
  UNISONO_ROUTE(gather_single, at::Tensor, at::Tensor, GatherOptions)
#endif
#undef UNISONO_ROUTE

  Result allgather(TensorLists& out, Tensors& in, const c10d::AllgatherOptions& options) override {
    return is_one_of_ours(in) ? Backend::allgather(out, in, options)
                              : real().allgather(out, in, options);
  }

  Result alltoall_base(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& out_rows,
                       std::vector<int64_t>& in_rows,
                       const c10d::AllToAllOptions& options) override {
    return is_ours(out) ? Backend::alltoall_base(out, in, out_rows, in_rows, options)
                        : real().alltoall_base(out, in, out_rows, in_rows, options);
  }

 private:
  // Looks for the key that Gloo sets in the store as a rank starts to connect.
  struct Search {
    Search(const c10::intrusive_ptr<c10d::Store>& shared, int rank, int ranks)
        : store(shared), next(rank), size(ranks) {}

    bool step(bool at_once = false) {
      using namespace std::chrono_literals;
      constexpr int kRanksInAStep = 16;
      const auto now = std::chrono::steady_clock::now();
      if (found >= 0 || (!at_once && now - last.load() < 500ms)) return found >= 0;
      last = now;
      for (int count = 0; count < std::min(kRanksInAStep, size) && found < 0; ++count) {
        const int rank = ++next % size;
        if (store.get(c10::str("0/", rank), 1ms)) found = rank;
      }
      return found >= 0;
    }

    TorchStore store;
    std::atomic<int> next;
    int size;
    std::atomic<int> found{-1};
    std::atomic<std::chrono::steady_clock::time_point> last{std::chrono::steady_clock::now()};
  };

  bool may_lose_results() const override { return true; }

  static bool is_ours(const at::Tensor& tensor) { return !tensor.defined() || tensor.is_cpu(); }
  template <class T>
  static bool is_ours(const std::vector<T>& list) {
    return list.empty() || is_ours(list[0]);
  }
  static bool is_one_of_ours(const Tensors& list) { return list.size() <= 1 && is_ours(list); }

  c10::intrusive_ptr<Member> make_like(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                       int size, const unisono::Options& options) const override {
    return c10::make_intrusive<GlooStandIn>(store, rank, size, options, makers().options());
  }

  // Gloo connects at its first collective, so a job that has none is spared its network.
  c10d::Backend& real() {
    const python::WithoutGil released;
    std::call_once(makes_real_, [&] {
      real_ = makers().backend(store(), rank_, size_, gloo_options_);
      has_real_ = true;
    });
    return *real_;
  }

  c10::intrusive_ptr<Options> gloo_options_;
  std::once_flag makes_real_;
  std::atomic<bool> has_real_{false};
  c10::intrusive_ptr<c10d::Backend> real_;
};

}  // namespace unisono::pytorch
