// Sends, receives and a split: the even ranks form one ring, and the odd ranks another.
// Run it with: unisono run -n 4 ./ring
#include <iostream>

#include <unisono/unisono.hpp>

int main() {
  using unisono::Transfer;
  auto world = unisono::connect();
  auto ring = world.split(/*color=*/world.rank() % 2);

  const int next = (ring.rank() + 1) % ring.size();
  const int previous = (ring.rank() + ring.size() - 1) % ring.size();
  const int mine = world.rank();
  int theirs = -1;
  ring.group({Transfer::send({&mine, 1}, next), Transfer::recv({&theirs, 1}, previous)});

  if (mine == 0) std::cout << "rank 0 heard from rank " << theirs << '\n';
}
