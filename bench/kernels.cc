// Times the reduction alone on one core, against that core's memory bandwidth. Then shows what one
// rank's large copy and reduction gain from Options::parallel_for. Prints two Markdown tables.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include <unisono/unisono.hpp>

#include "os/cpu.hpp"
#include "reduce/reduce.hpp"
#include "shm/workers.hpp"

namespace {

using namespace unisono;
using namespace unisono::internal;

// The inputs together are far larger than a cache.
constexpr size_t kTotalBytes = 384 << 20;

template <class Body>
double seconds_of(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

struct Outcome {
  double seconds;  // the contender's
  double ratio;    // the baseline's time over the contender's
};

template <class Baseline, class Contender>
Outcome race(const Baseline& baseline, const Contender& contender) {
  std::vector<Outcome> turns(7);
  for (Outcome& turn : turns) {
    const double theirs = seconds_of(baseline);
    turn.seconds = seconds_of(contender);
    turn.ratio = theirs / turn.seconds;
  }
  std::ranges::sort(turns, {}, &Outcome::ratio);
  return turns[turns.size() / 2];
}

// The arrays start at different offsets within a page, as separate allocations may.
std::vector<const std::byte*> divide(std::span<const std::byte> memory, size_t inputs) {
  std::vector<const std::byte*> sources(inputs);
  for (size_t index = 0; index < inputs; ++index)
    sources[index] = &memory[index * ((kTotalBytes / inputs) + (3 * kCacheLine))];
  return sources;
}

void race_memory(std::span<const std::byte> in, std::span<std::byte> out) {
  std::puts("| Inputs | GB/s read and written | Against a streaming copy |\n|---|---|---|");
  for (const size_t inputs : {2, 3, 4, 8, 16}) {
    const size_t bytes = kTotalBytes / inputs;
    const size_t moved = bytes * (inputs + 1);
    const auto sources = divide(in, inputs);
    const Destination to{out.data(), Caching::streamed};
    const Outcome outcome =
        race([&] { copy(in.first(moved / 2), out.data(), Caching::streamed); },
             [&] { reduce(DType::f32, Op::sum, sources, {&to, 1}, bytes / sizeof(float)); });
    std::printf("| %zu | %.1f | %.2f |\n", inputs,
                static_cast<double>(moved) / outcome.seconds / 1e9, outcome.ratio);
  }
}

void race_one_thread(std::span<const std::byte> in, std::span<std::byte> out) {
  constexpr size_t kBytes = 64 << 20;
  const Options options{.parallel_for = [](int count, const std::function<void(int)>& task) {
    std::vector<std::jthread> threads;
    for (int index = 1; index < count; ++index) threads.emplace_back(task, index);
    task(0);
  }};
  const auto cores = static_cast<int>(allowed_cpus().size());
  const auto gain = [&](const auto& work) {
    return race([&] { work(Workers()); }, [&] { work(Workers(options, cores)); }).ratio;
  };
  const auto sources = divide(in, 2);
  const Destination to{out.data(), Caching::streamed};
  std::printf("\n| 64 MiB | %d threads against one |\n|---|---|\n", cores);
  std::printf("| Copy | %.2f |\n", gain([&](const Workers& workers) {
                workers.copy(in.first(kBytes), out.data(), Caching::streamed);
              }));
  std::printf("| Sum of two inputs | %.2f |\n", gain([&](const Workers& workers) {
                workers.reduce(DType::f32, Op::sum, sources, {&to, 1}, kBytes);
              }));
}

}  // namespace

int main() {
  const std::vector<std::byte> in(kTotalBytes + 4096, std::byte{0x3f});
  std::vector<std::byte> out(kTotalBytes * 3 / 4, std::byte{1});
  race_memory(in, out);
  race_one_thread(in, out);
}
