// Options::parallel_for.
#include "shm/workers.hpp"

#include <thread>

#include "os/container.hpp"
#include "support/group.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

Options with_threads(std::atomic<int>& tasks) {
  Options options = test_options();
  options.parallel_for = [&tasks](int count, const std::function<void(int)>& task) {
    tasks += count;
    std::vector<std::jthread> threads(count);
    for (int index = 0; index < count; ++index) threads[index] = std::jthread(task, index);
  };
  return options;
}

TEST(LentThreads, DoNotChangeTheBits) {
  std::atomic<int> tasks = 0;
  const Options options = with_threads(tasks);
  const internal::Workers workers(options, 3);
  constexpr size_t kCount = 100'003;
  std::vector<reference::Data> inputs(5);
  std::vector<const std::byte*> sources(5);
  for (size_t index = 0; index < inputs.size(); ++index) {
    inputs[index] = reference::random_values(DType::bf16, kCount, index);
    sources[index] = inputs[index].data();
  }
  reference::Data sum(2 * kCount);
  reference::Data copied(2 * kCount);
  const internal::Destination to{sum.data(), internal::Caching::streamed};
  workers.reduce(DType::bf16, Op::avg, sources, {&to, 1}, sum.size());
  workers.copy(sum, copied.data());
  EXPECT_TRUE(copied == reference::reduce(DType::bf16, Op::avg, inputs));
  EXPECT_EQ(tasks, 6);
}

TEST(LentThreads, AreAskedForOnlyWithSpareCoresAndLargeCalls) {
  const int cores = static_cast<int>(internal::allowed_cpus().size());
  for (const int ranks : {1, cores}) {
    std::atomic<int> tasks = 0;
    const auto body = [&](Communicator& comm) {
      check(comm, {.count = 1000});
      EXPECT_EQ(tasks, 0);
      check(comm, {.count = 100'000});
    };
    run_group(Placement::threads, ranks, body, with_threads(tasks));
    if (!internal::cpu_quota()) {
      EXPECT_EQ(tasks > 0, ranks < cores);
    }
  }
}

}  // namespace
}  // namespace unisono::test
