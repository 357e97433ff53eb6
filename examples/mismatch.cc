// A bug on one rank is an error that names it, and the group carries on.
// Run it with: unisono run -n 4 ./mismatch
#include <iostream>
#include <vector>

#include <unisono/unisono.hpp>

int main() {
  auto comm = unisono::connect();
  std::vector<float> values(comm.rank() == 2 ? 1022 : 1024);
  try {
    comm.all_reduce(values);
  } catch (const unisono::Error& error) {
    if (comm.rank() == 0) std::cout << error.what() << '\n';
  }
  comm.barrier();
}
