// Takes the steps that its arguments name, so that a script can put connect() and Open MPI's calls
// in any order. OPEN_MPI_LIBRARY says which Open MPI to load.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <unisono/unisono.hpp>

namespace {

void* open_mpi() {
  const char* named = std::getenv("OPEN_MPI_LIBRARY");
  static void* const library = dlopen(named != nullptr ? named : "libmpi.so.40", RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

template <class... Arguments>
void call_mpi(const char* name, Arguments... arguments) {
  if (reinterpret_cast<int (*)(Arguments...)>(dlsym(open_mpi(), name))(arguments...) != 0)
    throw std::runtime_error(name);
}

void print_sum(unisono::Communicator& comm) {
  std::vector<int> sum{comm.rank() + 1};
  comm.all_reduce(sum);
  if (comm.rank() == 0) std::cout << "sum of " << comm.size() << " ranks: " << sum[0] << '\n';
  std::cout.flush();
}

}  // namespace

int main(int count, char** arguments) try {
  std::vector<unisono::Communicator> comms;
  for (const std::string step : std::span(arguments, count).subspan(1)) {
    if (step == "connect") comms.push_back(unisono::connect());
    if (step == "connect" || step == "sum") print_sum(comms.back());
    if (step == "close") comms.clear();
    if (step == "load") open_mpi();
    if (step == "init") call_mpi("MPI_Init", nullptr, nullptr);
    if (step == "barrier") call_mpi("MPI_Barrier", dlsym(open_mpi(), "ompi_mpi_comm_world"));
    if (step == "finalize") call_mpi("MPI_Finalize");
    if (step == "_exit") _exit(0);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
