#include <unisono/unisono.hpp>

int main() {
  auto comm = unisono::connect();
  std::vector<float> gradients(1 << 20, 1.0f);
  comm.all_reduce(gradients);
}
