// Symmetric arrays on NVSHMEM's heap, and the one-sided calls on them.
#include "cuda/backend/watchdog.hpp"
#include "cuda/driver/device_array.hpp"
#include "cuda/nvshmem/runtime.hpp"

namespace unisono::internal::nvshmem {
namespace {

class HeapWindow final : public OneSided {
 public:
  HeapWindow(GpuRankInfo info, std::vector<int> pes, Watchdog& watchdog)
      : info_(std::move(info)), pes_(std::move(pes)), watchdog_(watchdog) {}

  bool is_on_device() const override { return true; }

  std::unique_ptr<Allocation> allocate(size_t count, DType dtype, const Error* refusal) override {
    const Steps steps(info_.control, info_.options.timeout, Collective::allocate);
    steps.require_same_array(count, dtype, refusal);
    return allocate_array(steps, info_.device, pes_, count * size_of(dtype));
  }

  void put(Buffer remote, ConstBuffer local, const Signal* signal, int target, When when) override {
    const char* call = signal != nullptr ? "put_signal" : "put";
    require_symmetric(call, "destination", remote);
    if (is_across_network(remote, target, when))
      require_symmetric(call, "source of a put to a distant GPU", local);
    if (signal != nullptr) require_symmetric(call, "signal", {signal->word, 1});
    launch(call, when, {target}, [&](CUstream stream) {
      require_on(info_.device, local);
      const int pe = pes_[target];
      if (signal == nullptr) {
        if (local.count() != 0)
          library().nvshmemx_putmem_on_stream(remote.data(), local.data(), local.bytes(), pe,
                                              stream);
        return;
      }
      const Change change = signal->op == SignalOp::add ? Change::add : Change::set;
      if (local.count() == 0)
        return library().nvshmemx_signal_op_on_stream(signal->word, signal->value, change, pe,
                                                      stream);
      library().nvshmemx_putmem_signal_on_stream(remote.data(), local.data(), local.bytes(),
                                                 signal->word, signal->value, change, pe, stream);
    });
  }

  void get(Buffer local, ConstBuffer remote, int source, When when) override {
    require_symmetric("get", "source", remote);
    if (is_across_network(remote, source, when))
      require_symmetric("get", "destination of a get from a distant GPU", local);
    launch("get", when, {source}, [&](CUstream stream) {
      require_on(info_.device, local);
      if (local.count() != 0)
        library().nvshmemx_getmem_on_stream(local.data(), remote.data(), local.bytes(),
                                            pes_[source], stream);
    });
  }

  uint64_t wait_signal(const SignalWait& wait) override {
    constexpr std::array kTests{Test::eq, Test::ne, Test::gt, Test::ge, Test::lt, Test::le};
    require_own_gpus();
    require_symmetric("wait_signal", "signal", {wait.word, 1});
    launch("wait_signal", wait.when,
           awaited_ranks(wait.source, info_.control.rank(), info_.control.size()),
           [&](CUstream stream) {
             library().nvshmemx_signal_wait_until_on_stream(
                 const_cast<uint64_t*>(wait.word), kTests.at(static_cast<size_t>(wait.compare)),
                 wait.value, stream);
           });
    return wait.value;
  }

  void quiet(When when) override {
    launch("quiet", when, {info_.control.rank()},
           [](CUstream stream) { library().nvshmemx_quiet_on_stream(stream); });
  }

 private:
  // Whether `rank` is reached over the network. The network needs the local buffer to be registered
  // memory, and NVSHMEM ends the process if it is not.
  bool is_across_network(ConstBuffer remote, int rank, When when) {
    if (remote.count() == 0 || rank == info_.control.rank()) return false;
    const ScopedCudaContext in_context(info_.device);
    const auto held = runtime_.lock(when.timeout);
    return library().nvshmem_ptr(remote.data(), pes_[rank]) == nullptr;
  }

  void require_symmetric(const char* call, const char* role, ConstBuffer buffer) const {
    if (buffer.count() == 0 || runtime_.is_symmetric(buffer)) return;
    throw blame(call, info_.control.rank(),
                {Code::invalid_argument,
                 fmt::format("the {} does not lie within a symmetric array", role)});
  }

  void launch(std::string_view call, When when, std::vector<int> peers,
              FunctionRef<void(CUstream)> enqueue) {
    watchdog_.launch({call, when, std::move(peers)}, {}, [&](CUstream stream) {
      const auto held = runtime_.lock(when.timeout);
      enqueue(stream);
    });
  }

  Runtime& runtime_ = Runtime::get();
  GpuRankInfo info_;
  std::vector<int> pes_;
  Watchdog& watchdog_;
};

}  // namespace

std::unique_ptr<Allocation> allocate_array(const Steps& steps, const Device& device,
                                           const std::vector<int>& pes, size_t bytes) {
  Runtime& runtime = Runtime::get();
  if (steps.size() != runtime.pes())
    throw Error(Code::unsupported,
                "allocate: NVSHMEM allocates on all its processes at once. Allocate on a "
                "communicator that has them all, and use the array here");

  const std::shared_ptr<Array> array = runtime.allocate(steps, bytes);
  const std::shared_ptr<void> hold(nullptr, [array](void* /*none*/) { array->held = false; });
  runtime.together(steps, "clearing an array",
                   [array, device] { clear_now(device, {array->data, array->bytes}); });
  std::vector<void*> copies;
  steps.together([&] {
    const ScopedCudaContext in_context(device);
    const auto held = runtime.lock(steps.timeout());
    for (const int pe : pes) copies.push_back(library().nvshmem_ptr(array->data, pe));
  });
  copies[steps.rank()] = array->data;
  return std::make_unique<DeviceArray>(hold, std::move(copies));
}

std::unique_ptr<OneSided> open_window(const GpuRankInfo& info, std::vector<int> pes,
                                      Watchdog& watchdog) {
  return std::make_unique<HeapWindow>(info, std::move(pes), watchdog);
}

}  // namespace unisono::internal::nvshmem
