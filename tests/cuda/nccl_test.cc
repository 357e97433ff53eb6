// The nccl backend, and how the cuda backend shares its work with it.
#include "backends.hpp"

namespace unisono::test {
namespace {

TEST(GpuNccl, SendsAndReceives) {
  REQUIRE_MACHINE_FOR({"nccl"});
  run_on_gpus({"nccl"}, [](const GpuRank& own) {
    const int rank = own.gpu.rank;
    const int previous = (rank + 2) % 3;
    own.gpu.upload(reference::random_values(DType::f32, 999, rank), 0);
    int sender = -1;
    own.comm
        .group({Transfer::send(own.gpu.at(0, 999), (rank + 1) % 3),
                Transfer::recv(own.gpu.at(4001, 999), previous, 0, &sender)},
               own.executor())
        .wait();
    EXPECT_EQ(sender, previous);
    EXPECT_TRUE(own.gpu.download(4001, 3996) ==
                reference::random_values(DType::f32, 999, previous));

    if (rank == 0) own.comm.send(own.gpu.at(0, 999), 1, own.executor()).wait();
    if (rank == 1) {
      EXPECT_EQ(own.comm.recv(own.gpu.at(0, 999), 0, own.executor()).source(), 0);
      EXPECT_TRUE(own.gpu.download(0, 3996) == reference::random_values(DType::f32, 999, 0));
    }
    own.comm.barrier();
    if (rank == 0) die();
    EXPECT_FAILS(own.comm.recv(own.gpu.at(0, 1), 0, own.executor()).wait(), Code::peer_lost, {0});
  });
}

TEST(GpuNccl, RefusesWhatItLacks) {
  REQUIRE_MACHINE_FOR({"nccl", 1});
  const auto expect = [](const std::function<void(const GpuRank&)>& call, const char* phrase) {
    run_on_gpus({"nccl", 1}, [&](const GpuRank& own) {
      EXPECT_FAILS(call(own), Code::unsupported, {0}, {phrase});
    });
  };
  expect([](const GpuRank& own) { own.comm.recv(own.gpu.at(0, 1), any_source, own.executor()); },
         "any_source");
  expect([](const GpuRank& own) { own.comm.send(own.gpu.at(0, 1), 0, 5, own.executor()); }, "tags");
  expect([](const GpuRank& own) { own.check({.count = 1, .dtype = DType::i16}); }, "no sum of i16");
  expect([](const GpuRank& own) { own.comm.quiet(own.executor()); }, "Only nvshmem");
}

TEST(GpuNccl, PassesOnItsOptionsAndSharesFailuresWithParts) {
  REQUIRE_SIMULATOR();
  GpuGroup group{"nccl", 2};
  group.options.max_channels = 5;
  group.options.share_on_split = true;
  run_on_gpus(group, [](const GpuRank& own) {
    int blocks = 0;
    int shares = 0;
    probe_of<void(int*, int*)>("libnccl.so.2", "nccl_double_last_config")(&blocks, &shares);
    EXPECT_EQ(std::pair(blocks, shares), std::pair(5, 1));
    own.comm.split(0);
    own.check({.count = 10});
    Communicator part = own.comm.split(0);
    own.comm.barrier();
    if (own.gpu.rank == 0) part.abort();
    eventually([&] { return !own.comm.health(); });
    EXPECT_THAT(own.comm.health().error.value().what(), testing::HasSubstr("shares its resources"));
    part = {};
    own.comm = {};
    EXPECT_EQ(probe_of<int()>("libnccl.so.2", "nccl_double_live_communicators")(), 0);
  });
}

TEST(GpuNccl, ReportsAnAsyncError) {
  REQUIRE_SIMULATOR();
  run_on_gpus({"nccl"}, [](const GpuRank& own) {
    own.comm.barrier();
    if (own.gpu.rank == 1) setenv("SIMULATOR_DEFECT", "nccl_async", 1);
    EXPECT_FAILS(own.all_reduce().wait(), Code::system, {1}, {"NCCL"});
  });
}

TEST(GpuNccl, OneRanksFailureToStartReachesAllAndTheyMayTryAgain) {
  REQUIRE_SIMULATOR();
  const CliqueId id = CliqueId::create();
  run_ranks(Placement::processes, 3, [&](int rank) {
    const Options options{.timeout = 60s, .backend = "nccl", .device = rank};
    setenv("SIMULATOR_DEFECT", rank == 2 ? "nccl_old" : "", 1);
    EXPECT_FAILS(connect(id, rank, 3, options), Code::unsupported, {2}, {"2.10.3 is too old"});
    setenv("SIMULATOR_DEFECT", rank == 1 ? "nccl_init" : "", 1);
    EXPECT_FAILS(connect(id, rank, 3, options), Code::system, {1}, {"NCCL"});
    setenv("SIMULATOR_DEFECT", "", 1);
    Communicator comm = connect(id, rank, 3, options);
    GpuRank{Gpu(rank, 3, rank), comm}.check({.count = 10});
    comm.barrier();
    setenv("SIMULATOR_DEFECT", rank == 1 ? "nccl_init" : "", 1);
    EXPECT_THROW(comm.split(0), Error);
    comm = {};
    EXPECT_EQ(probe_of<int()>("libnccl.so.2", "nccl_double_live_communicators")(), 0);
  });
}

TEST(GpuChoice, KernelsRunWhatSuitsThem) {
  REQUIRE_MACHINE_FOR({"cuda"});
  const auto expect = [](Algorithm preferred, const Scenario& scenario, Algorithm wanted) {
    GpuGroup group{"cuda"};
    group.options.algorithm = preferred;
    run_on_gpus(group, [&](const GpuRank& own) {
      own.check(scenario);
      EXPECT_EQ(own.comm.last_algorithm(), wanted) << scenario;
    });
  };
  using enum Algorithm;
  expect(automatic, {.count = 100}, one_shot);
  expect(automatic, {.count = 140'000}, two_shot);
  expect(automatic, {.count = 1'100'000, .dtype = DType::i32, .in_place = true}, vendor);
  expect(automatic, {.count = 100, .dtype = DType::u32}, vendor);
  expect(two_shot, {.count = 100}, two_shot);
  expect(vendor, {.count = 100, .dtype = DType::i32}, vendor);
}

TEST(GpuChoice, NcclStandsInWhenPeersCannotBeReached) {
  REQUIRE_SIMULATOR();
  for (const char* defect : {"no_peer_access", "dropped_writes"}) {
    run_on_gpus({.backend = "cuda", .options = {.timeout = 4s}, .defect = defect},
                [](const GpuRank& own) {
                  own.check({.count = 100});
                  EXPECT_EQ(own.comm.last_algorithm(), Algorithm::vendor);
                  EXPECT_THAT(own.comm.to_string(), testing::HasSubstr("NCCL alone"));
                });
  }
}

TEST(GpuChoice, KernelsRunWhereNcclCannot) {
  const Gate refused;
  run_on_gpus({.backend = "cuda", .ranks = 2, .placement = Placement::threads, .devices = 1},
              [&](const GpuRank& own) {
                own.check({.count = 100});
                own.comm.barrier();
                if (own.gpu.rank == 1) return refused.await();
                EXPECT_FAILS(own.comm.barrier(own.executor()), Code::unsupported, {0},
                             {"needs NCCL"});
                refused.open();
              });
}

}  // namespace
}  // namespace unisono::test
