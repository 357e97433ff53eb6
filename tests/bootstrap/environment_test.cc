// connect() under each launcher's variables. tests/scripts/mpi.sh runs the real mpiexec.
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <map>

#include "support/folder.hpp"
#include "support/group.hpp"
#include "support/served_store.hpp"

namespace unisono::test {
namespace {

using enum Code;
using Variables = std::map<std::string, std::string>;

// "#" stands for the rank.
void replace_environment(const Variables& variables, int rank) {
  clearenv();
  for (const auto& [name, value] : variables) {
    setenv(name.c_str(), (value == "#" ? std::to_string(rank) : value).c_str(), 1);
  }
}

void expect_group(const Variables& variables, int size) {
  run_ranks(Placement::processes, size, [&](int rank) {
    replace_environment(variables, rank);
    for (int i = 0; i < 2; ++i) {
      Communicator comm = connect(test_options());
      EXPECT_EQ(comm.rank(), rank);
      EXPECT_EQ(comm.size(), size);
      expect_usable(comm);
    }
  });
}

void expect_error(const Variables& variables, Code code, const std::string& phrase,
                  const std::vector<int>& ranks = {}) {
  const Child child([&] {
    replace_environment(variables, 0);
    EXPECT_FAILS(connect(), code, ranks, {phrase});
  });
}

// Tests that run at the same time must not look like one job.
std::string job() { return std::to_string(getpid()); }

TEST(Environment, OfNoLauncherGivesAGroupOfOne) {
  expect_group({}, 1);
  expect_group({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, {"SLURM_JOB_ID", job()}},
               1);  // sbatch
}

TEST(Environment, OfOurOwn) {
  const Folder folder;
  const Variables ranks{{"UNISONO_RANK", "#"},
                        {"UNISONO_SIZE", "3"},
                        {"UNISONO_TOKEN", ServedStore::kToken},
                        {"RANK", "7"},
                        {"WORLD_SIZE", "9"}};
  const ServedStore server;
  const std::string unserved = TcpStoreServer().address();
  for (const std::string& store :
       {"file://" + folder.path.string(), "tcp://" + server.address(), "tcp://" + unserved + "/"}) {
    Variables variables = ranks;
    variables["UNISONO_STORE"] = store;
    expect_group(variables, 3);
  }
}

TEST(Environment, OfTorchrun) {
  expect_group({{"RANK", "#"},
                {"WORLD_SIZE", "3"},
                {"LOCAL_WORLD_SIZE", "3"},
                {"MASTER_ADDR", "127.0.0.1"},
                {"MASTER_PORT", "29500"},
                {"TORCHELASTIC_RUN_ID", job()},
                {"SLURM_PROCID", "5"}},
               3);
}

TEST(Environment, OfOpenMpi) {
  expect_group(
      {{"OMPI_COMM_WORLD_RANK", "#"}, {"OMPI_COMM_WORLD_SIZE", "3"}, {"PMIX_NAMESPACE", job()}}, 3);
}

TEST(Environment, OfMpich) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const std::array owners{internal::Fd(ends[0]), internal::Fd(ends[1])};
  expect_group({{"PMI_RANK", "#"}, {"PMI_SIZE", "3"}, {"PMI_FD", std::to_string(ends[0])}}, 3);
}

TEST(Environment, OfSlurm) {
  expect_group({{"SLURM_PROCID", "#"},
                {"SLURM_NTASKS", "8"},
                {"SLURM_STEP_NUM_TASKS", "3"},
                {"SLURM_JOB_ID", job()},
                {"SLURM_STEP_ID", "0"},
                {"SLURM_STEP_NUM_NODES", "1"}},
               3);
}

TEST(Environment, HalfSetIsAnError) {
  expect_error({{"UNISONO_RANK", "0"}}, invalid_argument, "UNISONO_SIZE is not");
  expect_error({{"UNISONO_STORE", "file:///x"}}, invalid_argument, "UNISONO_SIZE is not");
  expect_error({{"UNISONO_RANK", "0"}, {"UNISONO_SIZE", "2"}}, invalid_argument,
               "UNISONO_STORE is not");
  expect_error(
      {{"UNISONO_RANK", "0"}, {"UNISONO_SIZE", "2"}, {"UNISONO_STORE", "tcp://127.0.0.1:1"}},
      invalid_argument, "UNISONO_TOKEN is not");
  expect_error({{"WORLD_SIZE", "2"}}, invalid_argument, "RANK is not");
  expect_error({{"RANK", "0"}, {"WORLD_SIZE", "2"}}, invalid_argument, "MASTER_PORT is not");
  expect_error({{"OMPI_COMM_WORLD_RANK", "0"}}, invalid_argument, "OMPI_COMM_WORLD_SIZE is not");
  expect_error({{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}}, invalid_argument, "PMI_FD is not");
  expect_error({{"SLURM_PROCID", "1"}}, invalid_argument, "SLURM_STEP_NUM_TASKS is not");
}

TEST(Environment, BadValuesAreNamed) {
  expect_error({{"UNISONO_RANK", "two"}, {"UNISONO_SIZE", "2"}}, invalid_argument,
               "UNISONO_RANK: 'two'");
  expect_error({{"RANK", "2"}, {"WORLD_SIZE", "2"}}, invalid_argument, "from 0 to 1");
  expect_error({{"UNISONO_RANK", "0"}, {"UNISONO_SIZE", "2"}, {"UNISONO_STORE", "redis://x"}},
               invalid_argument, "file:///dir");
  expect_error({{"UNISONO_TIMEOUT", "soon"}}, invalid_argument, "UNISONO_TIMEOUT: 'soon'");
  expect_error({{"PMI_RANK", "0"}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "2"}}, invalid_argument,
               "spans hosts. Pass UNISONO_STORE");
}

TEST(Environment, SetsTheDefaultTimeOut) {
  expect_error(
      {{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", job()}, {"UNISONO_TIMEOUT", "50ms"}},
      timeout, "rank 1", {1});
}

}  // namespace
}  // namespace unisono::test
