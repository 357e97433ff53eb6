// The first all-reduce. Run it with: unisono run -n 4 ./hello
#include <iostream>
#include <vector>

#include <unisono/unisono.hpp>

int main() {
  auto comm = unisono::connect();
  std::vector<float> gradients(1 << 20, static_cast<float>(comm.rank() + 1));
  comm.all_reduce(gradients);
  if (comm.rank() == 0) std::cout << "sum of " << comm.size() << " ranks: " << gradients[0] << '\n';
}
