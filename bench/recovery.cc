// How long after a SIGKILL the survivors have shrunk, and finished an all-reduce. And how long a
// replacement then takes from its request until its first all-reduce has ended.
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
  std::atomic<Clock::rep> shrunk_at;
  std::atomic<Clock::rep> time_to_join;
};

const unisono::Options kOptions{.timeout = std::chrono::seconds(10)};

int play(const std::shared_ptr<unisono::Store>& store, int rank, int size, Board& board) {
  auto comm = unisono::connect(store, rank, size, kOptions);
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
  if (comm.size() == size - 1) board.shrunk_at = now[0];
  return comm.grow(1, store).all_reduce(values), 0;
}

int replace(const std::shared_ptr<unisono::Store>& store, Board& board) {
  for (int naps = 0; naps < 1000 && board.shrunk_at == 0; ++naps)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  std::array<float, 256> values{};
  const Clock::time_point start = Clock::now();
  auto comm = unisono::join(store, kOptions);
  comm.all_reduce(values);
  board.time_to_join = (Clock::now() - start).count();
  return 0;
}

// Returns the two times, in milliseconds.
std::array<double, 2> recover_once(int size, Board& board) {
  board.connected = 0;
  board.shrunk_at = board.time_to_join = 0;
  const unisono::TcpStoreServer server;
  const auto store = unisono::tcp_store(server.address(), server.token());
  std::vector<pid_t> ranks;
  for (int rank = 0; rank <= size; ++rank) {
    if (ranks.emplace_back(fork()) == 0)
      _exit(rank < size ? play(store, rank, size, board) : replace(store, board));
    if (ranks.back() < 0) throw std::runtime_error("cannot fork");
  }
  for (int naps = 0; naps < 1000 && board.connected < size; ++naps)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  const Clock::rep killed = Clock::now().time_since_epoch().count();
  kill(ranks[0], SIGKILL);
  for (const pid_t rank : ranks) waitpid(rank, nullptr, 0);
  if (board.time_to_join == 0) throw std::runtime_error("the job did not recover");
  const auto millis = [](Clock::rep time) {
    return std::chrono::duration<double, std::milli>(Clock::duration(time)).count();
  };
  return {millis(board.shrunk_at - killed), millis(board.time_to_join)};
}

}  // namespace

int main(int argc, char** argv) {
  void* board =
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const int size = argc > 1 ? std::stoi(argv[1]) : 4;
  std::vector<std::array<double, 2>> times(101);
  for (auto& time : times) time = recover_once(size, *static_cast<Board*>(board));
  for (const size_t part : {0, 1}) {
    std::ranges::sort(times, {}, [&](const auto& time) { return time.at(part); });
    std::printf("%s %d ranks: median %.1f ms, 95th percentile %.1f ms, worst %.1f ms\n",
                part == 0 ? "Shrinking from" : "Growing back to", size, times[50].at(part),
                times[95].at(part), times[100].at(part));
  }
}
