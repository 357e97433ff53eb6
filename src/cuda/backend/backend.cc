// The GPU backends. A call on a stream goes to a DeviceTransport. Every other call goes to the
// control plane: the host backend over the same ranks, which also carries set-up and failures.
#include <algorithm>

#include "core/activity.hpp"
#include "cuda/backend/watchdog.hpp"
#include "cuda/driver/device_array.hpp"
#include "cuda/gpu_stream.hpp"
#include "cuda/nccl/library.hpp"
#include "cuda/nvshmem/library.hpp"
#include "cuda/platform.hpp"
#include "os/tracer.hpp"

namespace unisono::internal {
namespace {

struct TransportStarter {
  std::string_view name;
  std::unique_ptr<DeviceTransport> (*start)(const GpuRankInfo&);
};

constexpr std::array kStarters{TransportStarter{"cuda", &start_kernel_transport},
                               TransportStarter{"nccl", &start_nccl_transport},
                               TransportStarter{"nvshmem", &start_nvshmem_transport}};

std::unique_ptr<Backend> build_with(std::string_view name, std::unique_ptr<Backend> host,
                                    const Options& options);

class GpuBackend final : public Backend, private Streams {
 public:
  GpuBackend(std::string_view name, std::unique_ptr<Backend> control, const Options& options)
      : Backend(control->rank(), control->size()),
        name_(name),
        control_(std::move(control)),
        info_{*control_, options, {}} {}

  // open() and adopt() are both collectives on the control plane.
  void open() {
    const Steps steps = info_.steps();
    steps.together([&] { info_.device = Device::open(info_.options.device); });
    steps.require_equal(info_.options.reproducible ? 1 : 0, [](uint64_t wanted) {
      return fmt::format("passed reproducible = {}", wanted != 0);
    });
    steps.require_equal(info_.options.multimem ? 1 : 0, [](uint64_t wanted) {
      return fmt::format("passed multimem = {}", wanted != 0);
    });
    steps.require_equal(static_cast<uint64_t>(info_.options.algorithm), [](uint64_t value) {
      return fmt::format("passed the algorithm {}", to_string(static_cast<Algorithm>(value)));
    });
  }

  void adopt(std::unique_ptr<DeviceTransport> transport) {
    transport_ = std::move(transport);
    info_.steps().together(
        [&] { window_ = transport_->open_window(watchdog_.emplace(info_, *transport_)); });
  }

  const GpuRankInfo& info() const { return info_; }

  void run(const Call& call) override {
    on_stream_ = Algorithm::automatic;
    control_->run(call);
  }

  std::unique_ptr<Backend> split(int color, int key, Options& options,
                                 const Error* refusal) override {
    options.device = info_.options.device;
    std::unique_ptr<GpuBackend> part;
    if (auto control = control_->split(color, key, options, refusal))
      part = std::make_unique<GpuBackend>(name_, std::move(control), options);
    const Steps steps(*control_, info_.options.timeout, Collective::split);
    steps.together([&] {
      if (part) part->open();
    });
    steps.together([&] { watchdog_->drain(); });
    std::unique_ptr<DeviceTransport> transport =
        transport_->split(color, part ? &part->info_ : nullptr);
    steps.together([&] {
      if (part) part->adopt(std::move(transport));
    });
    return part;
  }

  ShrinkResult shrink(const std::vector<int>& gone, Options& options) override {
    if (name_ == "nvshmem")
      throw Error(Code::unsupported, "shrink: NVSHMEM cannot go on without one of its ranks");
    options.device = info_.options.device;
    ShrinkResult next = control_->shrink(gone, options);
    next.backend = build_with(name_, std::move(next.backend), options);
    return next;
  }

  OneSided& one_sided() override { return window_ ? *window_ : control_->one_sided(); }
  std::string_view name() override { return name_; }
  Streams* streams() override { return this; }

  Transfers& transfers() override { return control_->transfers(); }

  // Checks the device first, so that the caller sees a fault without waiting for the watchdog.
  GroupHealth& health() override {
    transport_->report_faults();
    return control_->health();
  }

  Algorithm last_algorithm() const override {
    const Algorithm algorithm = on_stream_;
    return algorithm != Algorithm::automatic ? algorithm : control_->last_algorithm();
  }

  std::string describe() const override {
    return fmt::format("{} on GPU {}; {}", transport_->describe(), info_.options.device,
                       control_->describe());
  }

 private:
  void enqueue(const Call& call, Stream stream, Done done) override {
    GroupHealth& group = control_->health();
    group.activity()->collective_bytes.add(call.bytes());
    TraceSpan span;
    if (const Tracer* tracer = group.tracer()) {
      span = tracer->begin(call, group.progress_of(rank()).value().enqueued + 1,
                           TraceRecord::kOnStream);
      done = ending(span, std::move(done));
    }
    watchdog_->launch({call.shape().name, {stream, call.timeout}, std::nullopt, std::move(done)},
                      [&](CUstream on) {
                        if (call.refusal != nullptr) throw Error(*call.refusal);
                        span.set_algorithm(on_stream_ = transport_->run(call, on));
                      });
  }

  void enqueue(std::span<const Transfer> transfers, When when, Done done) override {
    std::vector<int> peers;
    for (const Transfer& transfer : transfers) {
      if (transfer.peer() != any_source) peers.push_back(transfer.peer());
    }
    std::ranges::sort(peers);
    peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
    GroupHealth& group = control_->health();
    if (const Tracer* tracer = group.tracer())
      done = ending(tracer->begin(transfers, TraceRecord::kOnStream), std::move(done));
    watchdog_->launch({name_batch(transfers), when, std::move(peers), std::move(done)},
                      [&](CUstream on) {
                        group.activity()->stream_transfers.add(transfers);
                        transport_->run(transfers, on);
                      });
  }

  static Done ending(TraceSpan span, Done done) {
    return [span, done = std::move(done)](std::optional<Error> error) {
      span.end(error.has_value());
      done(std::move(error));
    };
  }

  void poll() override { watchdog_->poll(); }
  void drain() override { watchdog_->drain(); }

  std::unique_ptr<Allocation> allocate(size_t count, DType dtype, const Error* refusal) override {
    const Steps steps(*control_, info_.options.timeout, Collective::allocate);
    steps.require_same_array(count, dtype, refusal);
    return transport_->allocate(steps, count * size_of(dtype));
  }

  void register_memory(const std::shared_ptr<void>& memory, size_t bytes) override {
    transport_->register_memory(memory, bytes);
  }

  std::string_view name_;
  std::unique_ptr<Backend> control_;
  GpuRankInfo info_;
  std::unique_ptr<DeviceTransport> transport_;
  std::optional<Watchdog> watchdog_;
  std::unique_ptr<OneSided> window_;
  std::atomic<Algorithm> on_stream_ = Algorithm::automatic;  // if the last collective was on one
};

std::unique_ptr<Backend> build_with(std::string_view name, std::unique_ptr<Backend> host,
                                    const Options& options) {
  const auto* starter = std::ranges::find(kStarters, name, &TransportStarter::name);
  auto backend = std::make_unique<GpuBackend>(starter->name, std::move(host), options);
  backend->info().steps().require_equal(starter - kStarters.begin(), [](uint64_t index) {
    return fmt::format("chose the backend {}", kStarters.at(index).name);
  });
  backend->open();
  backend->adopt(starter->start(backend->info()));
  return backend;
}

std::string name_gpus() {
  const int count = count_gpus();
  return fmt::format("{} GPU{}", count, count == 1 ? "" : "s");
}

}  // namespace

std::unique_ptr<Allocation> allocate_without_peer_access(
    const Steps& steps, const Device& device, size_t bytes,
    FunctionRef<std::shared_ptr<void>(size_t)> allocate) {
  std::unique_ptr<Allocation> array;
  steps.together([&] {
    const std::shared_ptr<void> memory = allocate(std::max<size_t>(bytes, 1));
    clear_now(device, {static_cast<std::byte*>(memory.get()), bytes});
    std::vector<void*> copies(steps.size());
    copies[steps.rank()] = memory.get();
    array = std::make_unique<DeviceArray>(memory, std::move(copies));
  });
  return array;
}

std::string probe_cuda() {
  std::string text = name_gpus() + ", our kernels and ";
  if (const auto cause = caught([&] { text += nccl::library().title; }))
    text += fmt::format("nothing else: {}", cause->what());
  return text;
}

std::string probe_nccl() {
  const std::string gpus = name_gpus();
  return gpus + ", " + nccl::library().title;
}

std::string probe_nvshmem() {
  const std::string gpus = name_gpus();
  return gpus + ", " + nvshmem::library().title;
}

std::unique_ptr<Backend> build_cuda(std::unique_ptr<Backend> host, const Options& options) {
  return build_with("cuda", std::move(host), options);
}

std::unique_ptr<Backend> build_nccl(std::unique_ptr<Backend> host, const Options& options) {
  return build_with("nccl", std::move(host), options);
}

std::unique_ptr<Backend> build_nvshmem(std::unique_ptr<Backend> host, const Options& options) {
  return build_with("nvshmem", std::move(host), options);
}

}  // namespace unisono::internal
