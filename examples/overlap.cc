// Averages each layer's gradients while the next layer's are computed.
// Run it with: unisono run -n 4 ./overlap
#include <algorithm>
#include <iostream>
#include <vector>

#include <unisono/unisono.hpp>

int main() {
  auto comm = unisono::connect();
  std::vector<std::vector<unisono::bf16>> layers(8, std::vector<unisono::bf16>(1 << 16));

  std::vector<unisono::Future> pending;
  for (auto& gradients : layers) {
    std::ranges::fill(gradients, unisono::bf16(static_cast<float>(comm.rank())));
    pending.push_back(comm.all_reduce(gradients, unisono::Op::avg, unisono::async));
  }
  for (const unisono::Future& future : pending) future.wait();

  if (comm.rank() == 0) std::cout << "mean gradient: " << layers.back()[0] << '\n';
}
