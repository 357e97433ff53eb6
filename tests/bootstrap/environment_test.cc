// connect() under each launcher's variables. tests/scripts/nesting.sh has the cases that need
// ancestors, and tests/scripts/launchers.sh runs the real launchers.
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <map>
#include <set>

#include "bootstrap/launcher.hpp"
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

// Where both set a variable, the second wins.
Variables merged(const Variables& first, Variables second) {
  second.insert(first.begin(), first.end());
  return second;
}

Variables open_mpi_of(int size) {
  return {{"OMPI_COMM_WORLD_RANK", "#"},
          {"OMPI_COMM_WORLD_SIZE", std::to_string(size)},
          {"PMIX_RANK", "#"},
          {"PMIX_NAMESPACE", job()}};
}

Variables slurm_of(int size) {
  return {{"SLURM_PROCID", "#"},
          {"SLURM_STEP_NUM_TASKS", std::to_string(size)},
          {"SLURM_JOB_ID", job()},
          {"SLURM_STEP_ID", "0"}};
}

Variables pod() {
  return {
      {"RANK", "0"}, {"WORLD_SIZE", "1"}, {"MASTER_ADDR", "127.0.0.1"}, {"MASTER_PORT", "29500"}};
}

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

TEST(Environment, OfFluxJsrunAndMvapich) {
  const Variables flux{{"FLUX_TASK_RANK", "#"}, {"FLUX_JOB_SIZE", "2"}, {"FLUX_JOB_ID", job()},
                       {"PMI_RANK", "#"},       {"PMI_SIZE", "2"},      {"PMI_JOBID", job()}};
  expect_group(flux, 2);
  expect_error(merged(flux, {{"FLUX_JOB_NNODES", "2"}}), invalid_argument, "spans hosts");
  expect_group({{"JSM_NAMESPACE_RANK", "#"},
                {"JSM_NAMESPACE_SIZE", "2"},
                {"PMIX_RANK", "#"},
                {"PMIX_NAMESPACE", job()}},
               2);
  expect_group({{"MV2_COMM_WORLD_RANK", "#"},
                {"MV2_COMM_WORLD_SIZE", "2"},
                {"MPIRUN_ID", job()},
                {"PMI_ID", "#"},
                {"PMI_PORT", "localhost:1"}},
               2);
}

TEST(Environment, OfSlurmOutsideAStepGivesAGroupOfOne) {
  for (const char* step : {"-4", "-5", "-6", "4294967292", "4294967291", "4294967290"})
    expect_group(merged(slurm_of(8), {{"SLURM_STEP_ID", step}}), 1);
}

TEST(Environment, OfSlurmWithoutTaskZeroOnTheFirstNode) {
  const Variables step = merged(slurm_of(2), {{"SLURM_STEP_NUM_NODES", "2"},
                                              {"SLURM_STEP_NODELIST", "127.0.0.[1-2]"},
                                              {"SLURM_LOCALID", "0"}});
  run_ranks(Placement::processes, 2, [&](int rank) {
    replace_environment(merged(step, {{"SLURMD_NODENAME", rank == 0 ? "127.0.0.2" : "127.0.0.1"}}),
                        rank);
    for (int again = 0; again < 20; ++again) EXPECT_EQ(connect(test_options()).size(), 2);
  });
}

TEST(Environment, WithoutASizeIsRefused) {
  const Folder folder;
  for (const Variables& launcher :
       {Variables{{"PMIX_RANK", "#"}, {"PMIX_NAMESPACE", job()}},
        Variables{{"PMI_ID", "#"}, {"PMI_PORT", "localhost:1"}}, Variables{{"PALS_RANKID", "#"}}}) {
    expect_error(launcher, invalid_argument, "set UNISONO_RANK=$P");
    expect_error(merged(launcher, pod()), invalid_argument, "how many ranks");
    expect_group(merged(launcher, {{"RANK", "#"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", job()}}), 2);
    expect_group(merged(launcher, {{"UNISONO_RANK", "#"},
                                   {"UNISONO_SIZE", "2"},
                                   {"UNISONO_STORE", "file://" + folder.path.string()}}),
                 2);
  }
  expect_group({{"PMIX_RANK", "0"}, {"PMIX_NAMESPACE", job()}, {"OMPI_MCA_ess", "singleton"}}, 1);
}

TEST(Environment, OfAPodYieldsToALauncher) {
  expect_group(pod(), 1);
  expect_group(merged(pod(), open_mpi_of(2)), 2);
  expect_group(merged(pod(), slurm_of(2)), 2);
}

TEST(Environment, LaunchersThatAgreeAreNoConflict) {
  for (const Variables& launcher : {open_mpi_of(2), slurm_of(2)}) {
    expect_group(merged(launcher, {{"WORLD_SIZE", "2"}}), 2);
    expect_group(merged(launcher, {{"RANK", "#"}, {"WORLD_SIZE", "2"}}), 2);
    expect_group(merged(launcher, {{"RANK", "#"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "1"}}), 2);
    expect_group(merged(launcher, {{"UNISONO_RANK", "#"}, {"UNISONO_SIZE", "2"}}), 2);
  }
}

TEST(Environment, LaunchersInNoKnownOrderAreBothNamed) {
  expect_error(merged(open_mpi_of(2), {{"RANK", "0"}, {"WORLD_SIZE", "3"}, {"MASTER_PORT", "1"}}),
               invalid_argument, "torchrun, but rank 0 of 2 by Open MPI");
  expect_error(merged(open_mpi_of(2), {{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}}), invalid_argument,
               "Open MPI, but rank 0 of 1 by MPICH");
  expect_error(merged(open_mpi_of(2), {{"WORLD_SIZE", "3"}}), invalid_argument, "RANK is not");
  expect_group(merged(open_mpi_of(2), slurm_of(3)), 2);  // as in a container
}

TEST(Environment, TorchrunLeavesTheNeighboursOfItsPortAlone) {
  const Child child([] {
    std::set<std::string> stores;
    for (int port = 20000; port < 29600; ++port) {
      const auto address = [](int number) { return "tcp://first:" + std::to_string(number); };
      replace_environment({{"RANK", "0"},
                           {"WORLD_SIZE", "2"},
                           {"LOCAL_WORLD_SIZE", "1"},
                           {"MASTER_ADDR", "first"},
                           {"MASTER_PORT", std::to_string(port)}},
                          0);
      const std::string store = internal::detect_launch().value().store;
      EXPECT_NE(store, address(port));
      if (port < 29500) continue;
      EXPECT_NE(store, address(port + 1));
      EXPECT_TRUE(stores.insert(store).second);
    }
  });
}

// Both ranks 0 are waiting before either rank 1 starts.
void expect_separate_sums(const Variables& variables, const std::string& differing) {
  const Gate started;
  run_ranks(Placement::processes, 4, [&](int process) {
    const int rank = process / 2;
    const int value = 1 + (process % 2);
    replace_environment(merged(variables, {{differing, std::to_string(value)}}), rank);
    if (rank == 0) started.open();
    started.await(2);
    if (rank == 1) usleep(100'000 * value);
    std::vector<int> sum{value};
    connect(test_options()).all_reduce(sum);
    EXPECT_EQ(sum[0], 2 * value);
  });
}

TEST(Environment, JobsOnOneStoreStayApart) {
  const Folder folder;
  const ServedStore server;
  const Variables files{{"UNISONO_STORE", "file://" + folder.path.string()}};
  const Variables tcp{{"UNISONO_STORE", "tcp://" + server.address()},
                      {"UNISONO_TOKEN", ServedStore::kToken}};
  expect_separate_sums(merged(files, {{"UNISONO_RANK", "#"}, {"UNISONO_SIZE", "2"}}),
                       "UNISONO_TOKEN");
  expect_separate_sums(merged(files, {{"RANK", "#"}, {"WORLD_SIZE", "2"}}), "MASTER_PORT");
  expect_separate_sums(merged(files, slurm_of(2)), "SLURM_STEP_ID");
  expect_separate_sums(merged(tcp, open_mpi_of(2)), "PMIX_NAMESPACE");
}

TEST(Environment, HalfSetIsAnError) {
  expect_error({{"UNISONO_RANK", "0"}}, invalid_argument, "UNISONO_SIZE is not");
  expect_error({{"UNISONO_STORE", "file:///x"}}, invalid_argument, "UNISONO_SIZE is not");
  expect_error({{"UNISONO_RANK", "0"}, {"UNISONO_SIZE", "2"}}, invalid_argument,
               "UNISONO_STORE is not");
  expect_error({{"UNISONO_RANK", "0"},
                {"UNISONO_SIZE", "2"},
                {"UNISONO_STORE", "tcp://127.0.0.1:1"},
                {"HOME", "/dev/null"}},
               Code::system, "set UNISONO_TOKEN");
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
