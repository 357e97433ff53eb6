// The GPU backends. A call on a stream goes to a DeviceTransport. Every other call goes to the
// control plane: the host backend over the same ranks, which also carries set-up and failures.
#include <algorithm>
#include <set>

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
    steps.require_equal(info_.options.vendor_above, [](uint64_t bytes) {
      return fmt::format("passed vendor_above = {}", bytes);
    });
    steps.require_equal(static_cast<uint64_t>(info_.options.algorithm), [](uint64_t value) {
      return fmt::format("passed the algorithm {}", to_string(static_cast<Algorithm>(value)));
    });
  }

  void adopt(std::unique_ptr<DeviceTransport> transport) {
    transport_ = std::move(transport);
    Watchdog& watchdog = watchdog_.emplace(info_, *transport_);
    info_.steps().together([&] { window_ = transport_->open_window(watchdog); });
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
    if (watchdog_) watchdog_->report_faults();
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
    const bool is_ours = call.refusal == nullptr && transport_->suits_kernels(call);
    launch({{&call, 1}, {}}, {stream, call.timeout}, is_ours, std::move(done), [&](CUstream on) {
      require_on_device(call.in);
      require_on_device(call.out);
      return transport_->run(call, on);
    });
  }

  void enqueue(std::span<const Transfer> transfers, When when, Done done) override {
    launch({{}, transfers}, when, /*is_ours=*/false, std::move(done), [&](CUstream on) {
      for (const Transfer& transfer : transfers) require_on(info_.device, transfer.buffer());
      return transport_->run(transfers, on), Algorithm::vendor;
    });
  }

  void supervise(const StreamCalls& calls, When when, FunctionRef<void()> enqueue,
                 Done done) override {
    launch(calls, when, /*is_ours=*/false, std::move(done),
           [&](CUstream /*known*/) { return enqueue(), Algorithm::vendor; });
  }

  bool suits_kernels(const Call& call) const override { return transport_->suits_kernels(call); }

  template <class Operand>
  void require_on_device(const Operand& operand) const {
    if (!operand.list) return require_on(info_.device, operand.whole);
    for (const ConstBuffer buffer : *operand.list) require_on(info_.device, buffer);
  }

  void launch(const StreamCalls& calls, When when, bool is_ours, Done done,
              FunctionRef<Algorithm(CUstream)> run) {
    GroupHealth& group = control_->health();
    Watchdog::Work work{calls.name(), when, std::nullopt, std::move(done), is_ours};
    if (calls.collectives.empty()) {
      std::set<int> peers;
      for (const Transfer& transfer : calls.transfers) peers.insert(transfer.peer());
      peers.erase(any_source);
      work.peers.emplace(peers.begin(), peers.end());
    }
    std::vector<TraceSpan> spans;
    if (const Tracer* tracer = group.tracer()) {
      uint64_t number = group.progress_of(rank()).value().enqueued;
      for (const Call& call : calls.collectives)
        spans.push_back(tracer->begin(call, ++number, TraceRecord::kOnStream));
      if (!calls.transfers.empty())
        spans.push_back(tracer->begin(calls.transfers, TraceRecord::kOnStream));
      work.done = ending(spans, std::move(work.done));
    }
    watchdog_->launch(std::move(work), calls, [&](CUstream on) {
      for (const Call& call : calls.collectives)
        group.activity()->collective_bytes.add(call.bytes());
      group.activity()->stream_transfers.add(calls.transfers);
      const Algorithm algorithm = run(on);
      if (!calls.collectives.empty()) on_stream_ = algorithm;
      for (const TraceSpan& span : spans) span.set_algorithm(algorithm);
    });
  }

  static Done ending(std::vector<TraceSpan> spans, Done done) {
    return [spans = std::move(spans), done = std::move(done)](std::optional<Error> error) {
      for (const TraceSpan& span : spans) span.end(error.has_value());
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
