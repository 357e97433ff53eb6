// Threads as ranks: a histogram, counted in parts. It needs no launcher.
#include <array>
#include <iostream>
#include <thread>
#include <vector>

#include <unisono/unisono.hpp>

int main() {
  std::vector<std::jthread> threads;
  for (unisono::Communicator& handle : unisono::in_process(4)) {
    threads.emplace_back([comm = std::move(handle)]() mutable {
      std::array<int, 10> last_digits{};
      for (int n = comm.rank(); n < 1000; n += comm.size()) ++last_digits.at(n * n % 10);
      comm.reduce(last_digits, /*root=*/0);
      if (comm.rank() == 0) std::cout << "squares that end in 6: " << last_digits[6] << '\n';
    });
  }
}
