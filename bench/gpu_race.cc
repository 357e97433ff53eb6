// Our kernels beside NCCL, an empty kernel and a device-to-device copy: f32 all-reduce, in
// alternating bursts. Each burst replays a graph, so that no contender is charged for the host's
// work.
//
//   unisono_gpu_race [RANKS [MAX_SIZE]]
//   unisono_gpu_race --model [RANKS [SIZE...]]
//
// The second form is for the simulator. It gives each kernel's trips and bytes, or with sizes,
// those of the kernel that is chosen for each.
#include <algorithm>
#include <future>
#include <span>

#include <fmt/format.h>

#include "bench/measure.hpp"
#include "bench/threads.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "cuda/driver/launch.hpp"
#include "os/library.hpp"

namespace {

using namespace unisono;
using namespace unisono::internal;
using namespace unisono::tools;

constexpr int kBursts = 9;
constexpr size_t kCalls = 50;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// The time of `body` in microseconds, on the slowest rank.
double time_together(Communicator& comm, const std::function<void()>& body) {
  comm.barrier();
  const auto start = Clock::now();
  body();
  double micros = std::chrono::duration<double, std::micro>(Clock::now() - start).count();
  comm.all_reduce({&micros, 1}, Op::max);
  return micros;
}

void on_each_rank(int ranks, const std::function<void(int)>& body) {
  std::vector<std::future<void>> results;
  results.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    results.push_back(std::async(std::launch::async, body, rank));
  for (std::future<void>& result : results) result.get();
}

class EmptyKernels {
 public:
  explicit EmptyKernels(int gpu) : device_(Device::open(gpu)), module_(device_) {
    const ScopedCudaContext in_context(device_);
    const cuda::CustomKernel empty{
        ".version 7.0\n.target sm_80\n.address_size 64\n"
        ".visible .entry empty(.param .u32 unused) { ret; }\n",
        "empty",
        {1, 32}};
    CUfunction kernel = load_custom_kernel(empty, 1, module_);
    stream_ = GpuStream::create(gpu);
    replay_ = stream_->capture([&] {
      for (size_t i = 0; i < kCalls; ++i)
        launch_kernel(kernel, empty.dimensions, 0, stream_->handle(), &gpu);
    });
  }

  void run() const {
    replay_();
    stream_->synchronize();
  }

 private:
  Device device_;
  Resources module_;
  std::unique_ptr<GpuStream> stream_;
  std::function<void()> replay_;
};

// Measures how much more it costs to wait through the Future than to wait for the stream.
void time_future(Communicator& ours, int gpu) {
  const std::unique_ptr<GpuStream> stream = GpuStream::create(gpu);
  const Memory memory = Collectives("cuda").allocate(64, gpu);
  const auto call = [&] { return ours.all_reduce(memory.as(DType::i32), on(stream->handle())); };
  std::vector<double> added;
  for (size_t i = 0; i < kCalls; ++i) {
    const double plain = time_together(ours, [&] { call(), stream->synchronize(); });
    added.push_back(time_together(ours, [&] { call().wait(); }) - plain);
  }
  if (ours.rank() == 0) fmt::print("# Future::wait adds {:.1f} us to its stream\n", median(added));
}

// NCCL as it comes, and as vLLM and SGLang set it for results that do not depend on the batch. Both
// are empty handles if it cannot start.
struct Nccl {
  Communicator& usual;
  Communicator& invariant;
};

// The device-to-device copy is timed as an all-reduce of one rank. On symmetric memory, NCCL has
// windows, and so its fastest kernels.
void race(Communicator& ours, Nccl nccl, int gpu, size_t most_bytes) {
  enum Contender { kOurs, kSymmetric, kCopy, kNccl, kNcclWindows, kNcclInvariant };
  Communicator alone = ours.split(ours.rank());
  std::vector<Communicator*> runners{&ours, &ours, &alone};
  if (nccl.invariant) runners.insert(runners.end(), {&nccl.usual, &nccl.usual, &nccl.invariant});
  const EmptyKernels empty(gpu);

  for (size_t bytes = 64; bytes <= most_bytes; bytes *= 4) {
    std::vector<Workload> workloads;
    workloads.reserve(runners.size());
    for (Communicator* comm : runners) {
      const Task task{
          .symmetric = workloads.size() == kSymmetric || workloads.size() == kNcclWindows,
          .gpu = gpu};
      workloads.emplace_back(*comm, task, bytes).reset();
    }
    for (Workload& workload : workloads) {
      time_burst(ours, workload, 1);
      workload.capture(kCalls);
      ours.barrier();
    }
    std::vector<std::vector<double>> times(runners.size());
    std::vector<double> floor;
    for (int burst = 0; burst < kBursts; ++burst) {
      floor.push_back(time_together(ours, [&] { empty.run(); }) / kCalls);
      for (size_t i = 0; i < runners.size(); ++i)
        times[i].push_back(time_burst(ours, workloads[i], 1) / kCalls * 1e6);
    }
    for (const Workload& workload : workloads) {
      if (workload.count_wrong() != 0) throw Error(Code::system, "a result was wrong");
    }
    ours.barrier();
    if (ours.rank() != 0) continue;
    const auto time = [&](Contender which) { return median(times[which]); };
    fmt::print("{:>10} {:>9.1f} {:>9.1f} {:>9.1f} {:>9.1f} {:>10.1f} {:>8.0f}% {:>8.0f}%", bytes,
               time(kOurs), time(kSymmetric), median(floor), time(kCopy),
               time(kOurs) - median(floor), 100 * time(kCopy) / time(kOurs),
               100 * time(kCopy) / time(kSymmetric));
    for (const auto& [theirs, own] : {std::pair(kNccl, kOurs), std::pair(kNcclWindows, kSymmetric),
                                      std::pair(kNcclInvariant, kOurs)}) {
      if (nccl.invariant) fmt::print(" {:>9.1f} {:>6.2f}x", time(theirs), time(theirs) / time(own));
    }
    fmt::print("\n");
    std::fflush(stdout);
  }
  time_future(ours, gpu);
}

void race_all(int ranks, size_t most_bytes) {
  const int gpus = count_gpus();
  // `reproducible` keeps every size on our kernels, and off NCCL.
  const Options options{
      .timeout = std::chrono::seconds(30), .backend = "cuda", .reproducible = true};
  std::vector<Communicator> ours = threads_on(gpus, ranks, options);
  std::vector<Communicator> nccl(ranks);
  std::vector<Communicator> invariant(ranks);
  const auto why = caught([&] {
    Options theirs{.timeout = options.timeout, .backend = "nccl"};
    nccl = threads_on(gpus, ranks, theirs);
    // NCCL reads these two for each new communicator.
    setenv("NCCL_ALGO", "allreduce:tree", 1);
    setenv("NCCL_PROTO", "Simple", 1);
    theirs.max_channels = 1;
    invariant = threads_on(gpus, ranks, theirs);
  });
  if (why) fmt::print("# Without NCCL: {}\n", why->what());
  fmt::print(
      "# {} ranks, {} GPUs. Median microseconds a call. Speeds are for ordinary buffers, and "
      "then for symmetric memory\n",
      ranks, gpus);
  fmt::print("{:>10} {:>9} {:>9} {:>9} {:>9} {:>10} {:>19} {:>17} {:>17} {:>17}\n", "bytes",
             "ordinary", "symmetric", "empty", "copy", "over empty", "of copy's speed", "NCCL",
             "with windows", "batch-invariant");
  on_each_rank(ranks, [&](int rank) {
    race(ours[rank], {nccl[rank], invariant[rank]}, rank % gpus, most_bytes);
  });
}

// Prints each kernel's simulated traffic. Bytes are relative to the minimum without a reducing
// switch, where each rank must send all but its own share twice.
void print_model(int ranks, size_t size, std::initializer_list<Algorithm> algorithms) {
  void (*take_traffic)(unsigned* trips, unsigned long long* bytes) = nullptr;
  if (caught([&] {
        Library("CUDA", "libcuda.so.1", "").find(take_traffic, "simulator_take_traffic");
      }))
    reject("--model needs the simulator's folder in LD_LIBRARY_PATH");
  fmt::print("# {} ranks, {}. Counted by the interpreter, not timed\n", ranks, format_size(size));
  fmt::print("{:<16} {:>18} {:>22}\n", "kernel", "trips in sequence", "bytes over the least");
  using enum Algorithm;
  for (const Algorithm algorithm : algorithms) {
    std::vector<Communicator> comms =
        in_process(ranks, {.algorithm = algorithm, .backend = "cuda"});
    unsigned trips = 0;
    unsigned long long bytes = 0;
    on_each_rank(ranks, [&](int rank) {
      Workload workload(comms[rank], {.symmetric = algorithm == direct, .gpu = rank}, size);
      workload.reset();
      if (rank == 0) take_traffic(&trips, &bytes);
      time_together(comms[rank], [&] {
        workload.call();
        if (algorithm != automatic && comms[rank].last_algorithm() != algorithm)
          throw Error(Code::system, "another kernel ran");
        workload.finish();
      });
      if (rank == 0) take_traffic(&trips, &bytes);
      if (workload.count_wrong() != 0) throw Error(Code::system, "a result was wrong");
    });
    fmt::print("{:<16} {:>18} {:>22.2f}\n", to_string(algorithm), trips,
               static_cast<double>(bytes) / (2.0 * (ranks - 1) * size));
  }
}

void run(std::span<char*> arguments) {
  const bool models = !arguments.empty() && arguments[0] == std::string_view("--model");
  if (models) arguments = arguments.subspan(1);
  const int ranks =
      !arguments.empty() ? parse_int("RANKS", arguments[0], 2, 8) : std::clamp(count_gpus(), 2, 8);
  using enum Algorithm;
  if (models && arguments.size() <= 1)
    print_model(ranks, 32 << 10, {inlined, inlined_two_shot, one_shot, two_shot, multimem, direct});
  for (size_t i = 1; models && i < arguments.size(); ++i)
    print_model(ranks, parse_size("SIZE", arguments[i]), {automatic});
  if (models) return;
  race_all(ranks, arguments.size() > 1 ? parse_size("MAX_SIZE", arguments[1]) : 64 << 20);
}

}  // namespace

int main(int argc, char** argv) {
  const auto error = caught([&] { run({argv + 1, argv + argc}); });
  if (error) std::fprintf(stderr, "unisono_gpu_race: %s\n", error->what());
  return error ? 1 : 0;
}
