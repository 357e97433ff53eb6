// Races Unisono against one MPI, in the same processes. bench/race runs it with each MPI installed.
//
// How fast two cores exchange a cache line can change fivefold from one moment to the next, so
// times from separate runs cannot be compared. The two libraries take turns in short bursts, and
// the result is the median of the ratios of neighbouring bursts.
//
// Usage: race [SIZE...]. Prints one line a size: bytes, MPI's µs, Unisono's µs, and the ratio.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <unisono/mpi.hpp>

namespace {

constexpr int kBursts = 31;
constexpr size_t kBytesInBurst = 32 << 20;
constexpr size_t kMostCallsInBurst = 2000;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

class Floats {
 public:
  explicit Floats(size_t count) : storage_(count + (kPage / sizeof(float))) {
    void* start = storage_.data();
    size_t room = storage_.size() * sizeof(float);
    view = {static_cast<float*>(std::align(kPage, count * sizeof(float), start, room)), count};
  }

  std::span<float> view;

 private:
  static constexpr size_t kPage = 4096;

  std::vector<float> storage_;
};

class Race {
 public:
  Race(unisono::Communicator& comm, size_t bytes)
      : comm_(comm),
        count_(bytes / sizeof(float)),
        calls_(std::clamp<size_t>(kBytesInBurst / bytes, 1, kMostCallsInBurst)),
        in_(count_),
        out_(count_) {
    for (size_t i = 0; i < count_; ++i) in_.view[i] = input(comm.rank(), i);
  }

  void run() {
    std::vector<double> theirs;
    std::vector<double> ours;
    std::vector<double> ratios;
    for (int turn = 0; turn < kBursts; ++turn) {
      theirs.push_back(burst([&] {
        MPI_Allreduce(in_.view.data(), out_.view.data(), static_cast<int>(count_), MPI_FLOAT,
                      MPI_SUM, MPI_COMM_WORLD);
      }));
      ours.push_back(burst([&] { comm_.all_reduce(in_.view, out_.view); }));
      ratios.push_back(theirs.back() / ours.back());
    }
    if (comm_.rank() != 0) return;
    std::printf("%zu %.3f %.3f %.3f\n", count_ * sizeof(float), median(theirs), median(ours),
                median(ratios));
  }

 private:
  // Small whole numbers, whose sum is exact in any order.
  static float input(int rank, size_t index) { return static_cast<float>(rank + (index % 251)); }

  // Microseconds a call, on the slowest rank. The first call only warms the caches.
  template <class Call>
  double burst(const Call& call) {
    std::ranges::fill(out_.view, -1.0F);
    call();
    comm_.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (size_t i = 0; i < calls_; ++i) call();
    double micros =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
    comm_.all_reduce({&micros, 1}, unisono::Op::max);
    check();
    return micros / static_cast<double>(calls_);
  }

  void check() const {
    const int size = comm_.size();
    const int sum_of_ranks = size * (size - 1) / 2;
    for (size_t i = 0; i < count_; ++i) {
      if (out_.view[i] !=
          (input(0, i) * static_cast<float>(size)) + static_cast<float>(sum_of_ranks)) {
        throw std::runtime_error("element " + std::to_string(i) + " is wrong");
      }
    }
  }

  unisono::Communicator& comm_;
  size_t count_;
  size_t calls_;
  Floats in_;
  Floats out_;
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    std::vector<size_t> sizes;
    for (const char* size : std::span(argv + 1, argv + argc)) sizes.push_back(std::stoull(size));
    if (sizes.empty()) sizes = {8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20};
    auto comm = unisono::connect_mpi(MPI_COMM_WORLD);
    for (const size_t bytes : sizes) Race(comm, std::max(bytes, sizeof(float))).run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "race: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}
