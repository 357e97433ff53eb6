// Implements PlanRank: our kernels, in order, and with threads that watch for faults.
#include "cuda/rank.hpp"

#include <mutex>
#include <utility>

#include "cuda/driver/call_order.hpp"
#include "cuda/driver/kernel_rank.hpp"
#include "os/ticker.hpp"

namespace unisono::internal {
namespace {

class OrderedRank final : public PlanRank {
 public:
  OrderedRank(Backend& control, const Options& options, const cuda::PlanOptions& plan)
      : control_(control), kernels_(control, options, plan), resources_(kernels_.device()) {
    static constexpr Millis kPollEvery{5};
    Steps(control, options.timeout).together([&] {
      const ScopedCudaContext in_context(kernels_.device());
      order_.emplace(kernels_.device()).keep_with_graphs(kernels_.memory());
      if (plan.async) own_stream_ = create_stream(resources_);
      for (CUevent* event : {&started_, &ended_}) *event = create_event(resources_);
      // Two threads, because a call of the driver may block for as long as a kernel waits.
      device_poller_.emplace("unisono-device", kPollEvery, [this] { kernels_.check_device(); });
      fault_poller_.emplace("unisono-faults", kPollEvery, [this] {
        kernels_.report_faults();
        const GroupStatus group = control_.health().status();
        group.failure ? kernels_.abort() : kernels_.note_gone(group.gone);
      });
    });
  }

  // The pollers still run meanwhile, and end a kernel that waits for a lost peer. Synchronising the
  // whole CUDA context instead would invalidate any capture that is open in it.
  ~OrderedRank() override {
    caught([&] {
      const ScopedCudaContext in_context(kernels_.device());
      order_->synchronize();
    });
  }

  void run(const Call& call, cuda::Stream caller_stream) override {
    const ScopedCudaContext in_context(kernels_.device());
    const std::scoped_lock lock(mutex_);
    auto* stream = static_cast<CUstream>(caller_stream);
    require_on(kernels_.device(), stream);
    require_on(kernels_.device(), call.in.whole);
    require_on(kernels_.device(), call.out.whole);
    if (own_stream_ != nullptr) {
      UNISONO_CUDA(cuEventRecord, started_, stream);
      UNISONO_CUDA(cuStreamWaitEvent, stream = own_stream_, started_, 0);
    }
    order_->run(stream, [&] { kernels_.launch(call, stream); });
    if (own_stream_ == nullptr) return;
    UNISONO_CUDA(cuEventRecord, ended_, stream);
    is_unjoined_ = true;
  }

  void join(cuda::Stream stream) override {
    // Wait only once for each call: an event that was recorded outside a capture cannot be awaited
    // inside one, nor the reverse.
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(is_unjoined_, false)) return;
    const ScopedCudaContext in_context(kernels_.device());
    UNISONO_CUDA(cuStreamWaitEvent, static_cast<CUstream>(stream), ended_, 0);
  }

  std::optional<Error> failure(bool asks_driver) override {
    if (asks_driver) kernels_.check_device();
    kernels_.report_faults();
    return control_.health().failure();
  }

 private:
  Backend& control_;
  KernelRank kernels_;
  Resources resources_;
  std::optional<CallOrder> order_;
  CUstream own_stream_ = nullptr;  // only with PlanOptions::async
  CUevent started_ = nullptr;
  CUevent ended_ = nullptr;
  std::mutex mutex_;
  bool is_unjoined_ = false;
  std::optional<Ticker> fault_poller_;
  std::optional<Ticker> device_poller_;
};

}  // namespace

std::unique_ptr<PlanRank> start_plan_rank(Backend& control, const Options& options,
                                          const cuda::PlanOptions& plan) {
  return std::make_unique<OrderedRank>(control, options, plan);
}

}  // namespace unisono::internal
