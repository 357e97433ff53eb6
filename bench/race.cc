// Races Unisono against one MPI, in the same processes. bench/race runs it with each MPI installed.
//
// How fast two cores exchange a cache line can change fivefold from one moment to the next, so
// times from separate runs cannot be compared. The contenders take turns in short bursts, and the
// result is the median of the ratios of neighbouring bursts.
//
// Usage: race [--fresh] [--ordinary] [BYTES...], where --ordinary leaves out symmetric memory and
// threads. Prints lines of: kind, bytes, MPI's µs, Unisono's µs, the ratio.
#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <future>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <unisono/mpi.hpp>

namespace {

using unisono::Communicator;
using Floats = std::span<float>;

constexpr int kBursts = 31;
constexpr size_t kBytesInBurst = 32 << 20;
constexpr size_t kMostCallsInBurst = 2000;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// One rank's input and output, and its part in a burst.
class Lane {
 public:
  Lane(Communicator& comm, size_t count, bool symmetric, bool fresh) : comm_(comm), fresh_(fresh) {
    for (Floats* side : {&in_, &out_}) {
      void* data =
          symmetric
              ? arrays_.emplace_back(comm.allocate<float>(count)).data()
              : memory_.emplace_back(unisono::Collectives().allocate(count * sizeof(float))).data();
      *side = {static_cast<float*>(data), count};
    }
    for (size_t i = 0; i < count; ++i) in_[i] = input(comm.rank(), i);
  }

  double time_unisono() {
    return burst([&] { comm_.all_reduce(in_, out_); });
  }

  double time_mpi() {
    return burst([&] {
      MPI_Allreduce(in_.data(), out_.data(), static_cast<int>(in_.size()), MPI_FLOAT, MPI_SUM,
                    MPI_COMM_WORLD);
    });
  }

 private:
  // Small whole numbers, whose sum is exact in any order.
  static float input(int rank, size_t index) { return static_cast<float>(rank + (index % 251)); }

  // Microseconds a call, on the slowest rank. The first call only warms the caches.
  template <class Call>
  double burst(const Call& call) {
    const size_t calls = std::clamp<size_t>(kBytesInBurst / in_.size_bytes(), 1, kMostCallsInBurst);
    std::ranges::fill(out_, -1.0F);
    call();
    comm_.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (size_t i = 0; i < calls; ++i) {
      call();
      if (fresh_) touch();
    }
    double micros =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
    comm_.all_reduce({&micros, 1}, unisono::Op::max);
    check();
    return micros / static_cast<double>(calls);
  }

  // Reads each cache line of the output and writes each of the input, as a program would.
  void touch() {
    constexpr size_t kFloatsInLine = 16;
    for (size_t i = 0; i < in_.size(); i += kFloatsInLine) in_[i] += 0 * out_[i];
  }

  void check() const {
    const int size = comm_.size();
    const int sum_of_ranks = size * (size - 1) / 2;
    for (size_t i = 0; i < out_.size(); ++i) {
      if (out_[i] != (input(0, i) * static_cast<float>(size)) + static_cast<float>(sum_of_ranks)) {
        throw std::runtime_error("element " + std::to_string(i) + " is wrong");
      }
    }
  }

  Communicator& comm_;
  bool fresh_;
  std::vector<unisono::Memory> memory_;
  std::vector<unisono::SymmetricArray<float>> arrays_;
  Floats in_;
  Floats out_;
};

// The same ranks as threads of rank 0's process, each on the cores of the process it stands for.
class Threads {
 public:
  Threads(Communicator& world, size_t count, bool fresh) : world_(world), cores_(world.size()) {
    cpu_set_t own;
    sched_getaffinity(0, sizeof(own), &own);
    world.all_gather({&own, sizeof(own), unisono::DType::u8},
                     {cores_.data(), cores_.size() * sizeof(own), unisono::DType::u8});
    if (world.rank() != 0) return;
    cpu_set_t all = own;
    for (const cpu_set_t& cores : cores_) CPU_OR(&all, &all, &cores);
    group_ = start_on(all, [&] { return unisono::in_process(world.size()); }).get();
    for (Communicator& comm : group_) lanes_.emplace_back(comm, count, false, fresh);
  }

  // The other processes sleep in the barrier meanwhile.
  double time() {
    std::vector<std::future<double>> times;
    times.reserve(lanes_.size());
    if (!lanes_.empty()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    for (size_t rank = 0; rank < lanes_.size(); ++rank) {
      times.push_back(start_on(cores_[rank], [this, rank] { return lanes_[rank].time_unisono(); }));
    }
    double micros = 0;
    for (std::future<double>& time : times) micros = time.get();
    world_.barrier();
    return micros;
  }

 private:
  template <class Body>
  static auto start_on(cpu_set_t cores, Body body) -> std::future<decltype(body())> {
    return std::async(std::launch::async, [=] {
      sched_setaffinity(0, sizeof(cores), &cores);
      return body();
    });
  }

  Communicator& world_;
  std::vector<cpu_set_t> cores_;
  std::vector<Communicator> group_;
  std::vector<Lane> lanes_;
};

void race(Communicator& world, size_t count, bool fresh, bool only_ordinary) {
  struct Contender {
    const char* kind;
    std::function<double()> time;
    std::vector<double> theirs = {};
    std::vector<double> ours = {};
    std::vector<double> ratios = {};
  };
  Lane ordinary(world, count, false, fresh);
  std::optional<Lane> symmetric;
  std::optional<Threads> threads;
  std::vector contenders{Contender{"ordinary", [&] { return ordinary.time_unisono(); }}};
  if (!only_ordinary) {
    contenders.push_back({"symmetric", [&lane = symmetric.emplace(world, count, true, fresh)] {
                            return lane.time_unisono();
                          }});
    contenders.push_back(
        {"threads", [&group = threads.emplace(world, count, fresh)] { return group.time(); }});
  }
  for (auto& [kind, time, theirs, ours, ratios] : contenders) {
    for (int turn = 0; turn < kBursts; ++turn) {
      theirs.push_back(ordinary.time_mpi());
      ours.push_back(time());
      if (world.rank() == 0) ratios.push_back(theirs.back() / ours.back());
    }
    if (world.rank() != 0) continue;
    std::printf("%s %zu %.3f %.3f %.3f\n", kind, count * sizeof(float), median(theirs),
                median(ours), median(ratios));
  }
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  try {
    bool fresh = false;
    bool only_ordinary = false;
    std::vector<size_t> sizes;
    for (const std::string argument : std::span(argv + 1, argv + argc)) {
      fresh |= argument == "--fresh";
      only_ordinary |= argument == "--ordinary";
      if (!argument.starts_with("--")) sizes.push_back(std::stoull(argument));
    }
    if (sizes.empty()) sizes = {8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20};
    auto world = unisono::connect_mpi(MPI_COMM_WORLD);
    for (const size_t bytes : sizes)
      race(world, std::max<size_t>(bytes / sizeof(float), 1), fresh, only_ordinary);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "race: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}
