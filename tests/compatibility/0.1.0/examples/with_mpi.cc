// Inside an MPI program: the same ranks, and a type that MPI lacks.
// Build it with: mpicxx -std=c++20 with_mpi.cc -lunisono
#include <array>
#include <iostream>

#include <unisono/mpi.hpp>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int world_rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world_rank % 2, world_rank, &half);

  auto comm = unisono::connect_mpi(half);
  std::array value{unisono::bf16(static_cast<float>(comm.rank() + 1))};
  comm.all_reduce(value);
  if (world_rank == 0)
    std::cout << "bf16 sum over " << comm.size() << " ranks: " << value[0] << '\n';

  MPI_Comm_free(&half);
  return MPI_Finalize();
}
