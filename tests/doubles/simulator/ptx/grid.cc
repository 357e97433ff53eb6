// Schedules a kernel's blocks and threads at random, and implements block barriers.
#include "grid.hpp"

#include <cstdio>
#include <list>
#include <numeric>
#include <thread>
#include <utility>

#include "thread.hpp"

namespace simulator::ptx {
namespace {

std::map<int, unsigned>& resident_blocks = *new std::map<int, unsigned>();  // by device

struct Block;

struct Runner {
  Block* block;
  Thread* thread;
};

struct Block {
  BlockContext context;
  ThreadId id;
  std::vector<uint64_t> registers;
  std::vector<Thread> threads = {};
  std::vector<Runner> waiting = {};  // at a barrier
  size_t exited = 0;
};

// One running kernel. run() takes machine_mutex(), and the private methods run under it.
class Grid {
 public:
  Grid(const Launch& launch, std::mt19937& random)
      : launch_(launch), random_(random), unstarted_(launch.blocks) {
    // CUDA promises no order among blocks.
    std::iota(unstarted_.begin(), unstarted_.end(), 0);
    std::ranges::shuffle(unstarted_, random);
  }

  bool run() {
    constexpr unsigned kLongestSleep = 100;
    for (unsigned backoff = 0; !blocks_.empty() || !unstarted_.empty();) {
      {
        const std::scoped_lock lock(machine_mutex());
        try {
          backoff = advance() ? 0 : std::min((2 * backoff) + 1, kLongestSleep);
        } catch (const Crash& crash) {
          std::fprintf(stderr, "Simulator: %s\n", crash.why.c_str());
          resident_blocks[launch_.device] -= blocks_.size();
          return false;
        }
      }
      // Now and then the whole device falls behind its peers.
      const unsigned pause = backoff == 0 && random_() % 32 == 0 ? random_() % 400 : backoff;
      if (pause != 0) std::this_thread::sleep_for(std::chrono::microseconds(pause));
    }
    stream_.end_work(ended_);
    return true;
  }

 private:
  // Runs threads for a while. Returns false if they did nothing but poll.
  bool advance() {
    constexpr uint64_t kStepsAtOnce = 20'000;
    while (!unstarted_.empty() && resident_blocks[launch_.device] < launch_.multiprocessors) {
      start_block(unstarted_.back());
      unstarted_.pop_back();
    }
    if (ready_.empty() || random_() % 4 == 0) {
      ready_.insert(ready_.end(), polling_.begin(), polling_.end());
      polling_.clear();
    }
    bool progressed = false;
    for (uint64_t steps = 0; !ready_.empty();) {
      if (steps > kStepsAtOnce) return true;
      std::swap(ready_[random_() % ready_.size()], ready_.back());
      const Runner runner = ready_.back();
      Thread& thread = *runner.thread;
      const Thread::State state = thread.run(1 + (random_() % 16));
      steps += std::exchange(thread.steps, 0);
      progressed |= std::exchange(thread.has_written, false);
      if (state == Thread::State::ready) continue;
      ready_.pop_back();
      if (state == Thread::State::polling) {
        polling_.push_back(runner);
        continue;
      }
      progressed = true;
      state == Thread::State::exited ? void(++runner.block->exited)
                                     : runner.block->waiting.push_back(runner);
      release_if_complete(*runner.block);
    }
    return progressed;
  }

  void start_block(uint16_t index) {
    const Kernel& kernel = *launch_.kernel;
    ++resident_blocks[launch_.device];
    Block& block = blocks_.emplace_back(
        BlockContext{
            kernel, launch_.parameters, launch_.drops_remote_writes,
            std::vector(kernel.static_shared_bytes + launch_.shared_bytes, std::byte{0xcd})},
        ThreadId{static_cast<uint16_t>(launch_.device), stream_.id, index});
    if (!spare_registers_.empty()) {
      block.registers = std::move(spare_registers_.back());
      spare_registers_.pop_back();
    }
    block.registers.resize(
        std::max(block.registers.size(), size_t{launch_.threads} * kernel.registers));
    block.threads.reserve(launch_.threads);
    for (ThreadId id = block.id; block.threads.size() < launch_.threads;) {
      id.thread = block.threads.size();
      uint64_t* registers = &block.registers[size_t{id.thread} * kernel.registers];
      registers[kThreads] = launch_.threads;
      registers[kBlocks] = launch_.blocks;
      ready_.push_back({&block, &block.threads.emplace_back(block.context, ThreadOrder(id, stream_),
                                                            registers)});
    }
  }

  // A barrier waits only for the threads that have not exited.
  void release_if_complete(Block& block) {
    if (block.waiting.size() + block.exited < block.threads.size()) return;
    Clock clock;
    Trips trips;
    const Clock* last = nullptr;
    for (const Thread& thread : block.threads) {
      if (last == nullptr || !thread.order.clock.is(*last)) clock.join(thread.order.clock);
      last = &thread.order.clock;
      trips.join(thread.trips);
    }
    if (block.waiting.empty()) return end_block(block, clock);

    clock.add(block.id, stream_.now++);
    const auto votes =
        std::ranges::count_if(block.waiting, [](Runner runner) { return runner.thread->vote(); });
    for (const Runner runner : block.waiting) {
      runner.thread->order.clock = clock;
      runner.thread->trips = trips;
      runner.thread->leave_barrier(votes != 0, votes == std::ssize(block.waiting));
      ready_.push_back(runner);
    }
    block.waiting.clear();
  }

  void end_block(Block& block, const Clock& clock) {
    ended_.join(clock);
    --resident_blocks[launch_.device];
    spare_registers_.push_back(std::move(block.registers));
    blocks_.remove_if([&](const Block& other) { return &other == &block; });
  }

  // Register files are reused, because faulting in fresh pages would cost more than most kernels.
  static inline auto& spare_registers_ = *new std::vector<std::vector<uint64_t>>();

  const Launch& launch_;
  std::mt19937& random_;
  StreamOrder& stream_ = StreamOrder::of_this_thread();
  std::vector<uint16_t> unstarted_;
  std::list<Block> blocks_;
  std::vector<Runner> ready_;
  std::vector<Runner> polling_;
  Clock ended_;
};

}  // namespace

bool run_grid(const Launch& launch, std::mt19937& random) { return Grid(launch, random).run(); }

}  // namespace simulator::ptx
