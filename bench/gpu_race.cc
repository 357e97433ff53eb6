// Our kernels beside NCCL and a device-to-device copy: f32 all-reduce, in alternating bursts.
// Each burst replays a graph, so that no contender is charged for our work on the host.
//
//   unisono_gpu_race [RANKS [MAX_SIZE]]
#include <algorithm>
#include <future>
#include <span>

#include <fmt/core.h>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "bench/measure.hpp"
#include "bench/threads.hpp"

namespace {

using namespace unisono;
using namespace unisono::tools;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// `nccl` may be empty. An all-reduce of one rank is the copy.
void race(Communicator ours, Communicator nccl, int gpu, size_t most_bytes) {
  constexpr int kBursts = 9;
  constexpr size_t kCalls = 50;
  Communicator alone = ours.split(ours.rank());
  std::vector<Communicator*> runners{&ours, &alone};
  if (nccl) runners.push_back(&nccl);

  for (size_t bytes = 64; bytes <= most_bytes; bytes *= 4) {
    std::vector<Workload> workloads;
    workloads.reserve(runners.size());
    for (Communicator* comm : runners)
      workloads.emplace_back(*comm, Task{.gpu = gpu}, bytes).reset();
    for (Workload& workload : workloads) {
      time_burst(ours, workload, 1);
      workload.capture(kCalls);
      ours.barrier();
    }
    std::vector<std::vector<double>> times(runners.size());
    std::vector<double> ratios;
    for (int burst = 0; burst < kBursts; ++burst) {
      for (size_t i = 0; i < runners.size(); ++i)
        times[i].push_back(time_burst(ours, workloads[i], 1) / kCalls * 1e6);
      ratios.push_back(times.back().back() / times[0].back());
    }
    for (const Workload& workload : workloads) {
      if (workload.count_wrong() != 0) throw Error(Code::system, "a result was wrong");
    }
    ours.barrier();
    if (ours.rank() != 0) continue;
    fmt::print("{:>10} {:>10.1f} {:>10.1f}", bytes, median(times[0]), median(times[1]));
    if (nccl) fmt::print(" {:>10.1f} {:>9.2f}x", median(times[2]), median(ratios));
    fmt::print("\n");
  }
}

void race_all(std::span<char*> arguments) {
  const int gpus = internal::count_gpus();
  const int ranks = arguments.size() > 1 ? internal::parse_int("RANKS", arguments[1], 2, 8)
                                         : std::clamp(gpus, 2, 8);
  const size_t most_bytes =
      arguments.size() > 2 ? internal::parse_size("MAX_SIZE", arguments[2]) : 16 << 20;
  // Being reproducible keeps every size on our kernels.
  std::vector<Communicator> ours =
      threads_on(gpus, ranks, {.backend = "cuda", .reproducible = true});
  std::vector<Communicator> nccl(ranks);
  if (const auto why =
          internal::caught([&] { nccl = threads_on(gpus, ranks, {.backend = "nccl"}); }))
    fmt::print("# Without NCCL: {}\n", why->what());
  fmt::print("# {} ranks, {} GPUs. Microseconds a call, and the median of NCCL's time over ours\n",
             ranks, gpus);
  fmt::print("{:>10} {:>10} {:>10} {:>10} {:>10}\n", "bytes", "ours", "copy", "NCCL", "ratio");

  std::vector<std::future<void>> results;
  results.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    results.push_back(std::async(std::launch::async, race, std::move(ours[rank]),
                                 std::move(nccl[rank]), rank % gpus, most_bytes));
  }
  for (std::future<void>& result : results) result.get();
}

}  // namespace

int main(int argc, char** argv) {
  const auto error = internal::caught([&] { race_all({argv, static_cast<size_t>(argc)}); });
  if (error) std::fprintf(stderr, "unisono_gpu_race: %s\n", error->what());
  return error ? 1 : 0;
}
