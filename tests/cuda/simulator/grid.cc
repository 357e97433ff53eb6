#include "grid.hpp"

#include <sys/mman.h>
#include <ucontext.h>

#include <thread>
#include <utility>
#include <vector>

#include "device.hpp"

namespace simulator {
namespace {

constexpr size_t kStackBytes = 64 << 10;

struct Fiber {
  Thread thread;
  ucontext_t context;
  bool ended;
};

struct Barrier {
  std::vector<Fiber*> waiting;
  size_t living = 0;
  int votes = 0;
  int result = 0;
};

struct Grid {
  void release_if_full(Barrier& barrier) {
    if (barrier.waiting.size() != barrier.living) return;
    barrier.result = std::exchange(barrier.votes, 0);
    ready.insert(ready.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
  }

  // Unlike swapcontext, these two leave a sanitizer's view of the stacks alone.
  static void jump(ucontext_t& from, const ucontext_t& to) {
    volatile bool back = false;
    getcontext(&from);
    if (back) return;
    back = true;
    setcontext(&to);
  }

  const std::function<void()>& kernel;
  std::vector<Barrier> barriers;
  std::vector<Fiber*> ready = {};
  std::vector<Fiber*> sleeping = {};
  Fiber* current = nullptr;
  ucontext_t scheduler = {};
};

thread_local Grid* running = nullptr;

// Apart, because a function that returns twice would spoil its caller's locals.
[[gnu::noinline]] void initialize(ucontext_t& context) { getcontext(&context); }

void enter() {
  running->kernel();
  running->current->ended = true;
}

}  // namespace

const Thread& current_thread() { return running->current->thread; }

int block_barrier(int vote) {
  Fiber* self = running->current;
  Barrier& barrier = running->barriers[self->thread.block_index.x];
  barrier.votes |= vote;
  barrier.waiting.push_back(self);
  running->release_if_full(barrier);
  Grid::jump(self->context, running->scheduler);
  return barrier.result;
}

void give_way() {
  running->sleeping.push_back(running->current);
  Grid::jump(running->current->context, running->scheduler);
}

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel,
              std::mt19937& random) {
  std::vector<Fiber> fibers(size_t{blocks} * threads);
  const size_t bytes = fibers.size() * kStackBytes;
  auto* stacks = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (stacks == MAP_FAILED) throw std::bad_alloc();
  Grid grid{kernel, std::vector<Barrier>(blocks, {{}, threads})};
  running = &grid;
  for (unsigned i = 0; i < fibers.size(); ++i) {
    Fiber& fiber = fibers[i];
    fiber.thread = {{i % threads, 0, 0}, {i / threads, 0, 0}, {threads, 1, 1}, {blocks, 1, 1}};
    initialize(fiber.context);
    fiber.context.uc_stack = {stacks + (i * kStackBytes), 0, kStackBytes};
    fiber.context.uc_link = &grid.scheduler;
    makecontext(&fiber.context, enter, 0);
    grid.ready.push_back(&fiber);
  }

  while (!grid.ready.empty() || !grid.sleeping.empty()) {
    if (grid.ready.empty()) std::this_thread::yield();
    if (grid.ready.empty() || random() % 16 == 0) {
      grid.ready.insert(grid.ready.end(), grid.sleeping.begin(), grid.sleeping.end());
      grid.sleeping.clear();
    }
    // Now and then the whole device falls behind its peers.
    if (random() % (8 * fibers.size()) == 0)
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
    std::swap(grid.ready[random() % grid.ready.size()], grid.ready.back());
    grid.current = grid.ready.back();
    grid.ready.pop_back();
    Grid::jump(grid.scheduler, grid.current->context);
    if (!grid.current->ended) continue;
    Barrier& barrier = grid.barriers[grid.current->thread.block_index.x];
    --barrier.living;
    grid.release_if_full(barrier);
  }
  running = nullptr;
  munmap(stacks, bytes);
}

}  // namespace simulator
