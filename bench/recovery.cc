// How long after a SIGKILL the survivors have shrunk, and finished an all-reduce.
//
// Usage: recovery [RANKS]. The victim is rank 0, and the others are in the middle of their calls.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include <unisono/unisono.hpp>

namespace {

using Clock = std::chrono::steady_clock;

struct Board {
  std::atomic<int> connected;
  std::atomic<Clock::rep> working_again;
};

int play(const unisono::CliqueId& id, int rank, int size, Board& board) {
  auto comm = unisono::connect(id, rank, size, {.timeout = std::chrono::seconds(10)});
  std::array<float, 256> values{};
  ++board.connected;
  try {
    while (true) comm.all_reduce(values);
  } catch (const unisono::Error&) {
    comm = comm.shrink();
  }
  comm.all_reduce(values);
  std::array now{Clock::now().time_since_epoch().count()};
  comm.all_reduce(now, unisono::Op::max);
  if (comm.size() == size - 1) board.working_again = now[0];
  return 0;
}

double recover_once(int size, Board& board) {
  board.connected = 0;
  board.working_again = 0;
  const auto id = unisono::CliqueId::create();
  std::vector<pid_t> ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (ranks.emplace_back(fork()) == 0) _exit(play(id, rank, size, board));
    if (ranks.back() < 0) throw std::runtime_error("cannot fork");
  }
  for (int naps = 0; naps < 1000 && board.connected < size; ++naps)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  const Clock::time_point killed = Clock::now();
  kill(ranks[0], SIGKILL);
  for (const pid_t rank : ranks) waitpid(rank, nullptr, 0);
  if (board.working_again == 0) throw std::runtime_error("the survivors did not recover");
  const Clock::time_point working{Clock::duration(board.working_again)};
  return std::chrono::duration<double, std::milli>(working - killed).count();
}

}  // namespace

int main(int argc, char** argv) {
  void* board =
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const int size = argc > 1 ? std::stoi(argv[1]) : 4;
  std::vector<double> times(101);
  for (double& time : times) time = recover_once(size, *static_cast<Board*>(board));
  std::ranges::sort(times);
  std::printf("%d ranks: median %.1f ms, 95th percentile %.1f ms, worst %.1f ms\n", size, times[50],
              times[95], times[100]);
}
