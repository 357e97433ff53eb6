// The nccl backend, and how the cuda backend divides calls between its kernels and NCCL.
#include "backends.hpp"
#include "support/hosts.hpp"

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
    test_hook<void(int*, int*)>("libnccl.so.2", "nccl_double_last_config")(&blocks, &shares);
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
    EXPECT_EQ(ask_nccl_double("live_communicators"), 0);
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
    EXPECT_EQ(ask_nccl_double("live_communicators"), 0);
  });
}

// Every call below is the first of its algorithm or pair of ranks, at which NCCL would block to
// connect.
TEST(GpuNccl, OneThreadDrivesAllTheGpusOfAProcess) {
  REQUIRE_MACHINE_FOR({"nccl", 3, Placement::threads});
  const auto drive = [](std::span<Communicator> comms) {
    const std::array<Gpu, 3> gpus{{{0, 3, 0}, {1, 3, 1}, {2, 3, 2}}};
    std::vector<Memory> memory;
    for (const Gpu& gpu : gpus) {
      memory.push_back(Collectives("nccl").allocate(64, gpu.rank));
      comms[gpu.rank].register_memory(memory.back());
    }
    const auto on_all = [&](const std::function<Future(const Gpu&, Communicator&)>& call) {
      std::vector<Future> futures;
      futures.reserve(3);
      for (const Gpu& gpu : gpus) futures.push_back(call(gpu, comms[gpu.rank]));
      for (const Future& future : futures) future.wait();
    };
    for (const size_t count : {1, 3000, 500'000}) {
      for (const Gpu& gpu : gpus) gpu.upload(reference::Data(count, std::byte{2}), 0);
      on_all([&](const Gpu& gpu, Communicator& comm) {
        return comm.all_reduce(gpu.at(0, count, DType::u8), on(gpu.stream));
      });
      for (const Gpu& gpu : gpus)
        EXPECT_TRUE(gpu.download(0, count) == reference::Data(count, std::byte{6}));
    }
    on_all([&](const Gpu& gpu, Communicator& comm) {
      return comm.all_to_all(gpu.at(0, 3), gpu.at(64, 3), on(gpu.stream));
    });
    on_all([&](const Gpu& gpu, Communicator& comm) {
      return comm.all_reduce(memory[gpu.rank].as(DType::f32), on(gpu.stream));
    });
    const auto arrays = Collectives::allocate_on_devices(comms, 100, DType::f32);
    on_all([&](const Gpu& gpu, Communicator& comm) {
      return comm.all_reduce(arrays[gpu.rank], on(gpu.stream));
    });
  };
  for (const int mode : {0, 1, 2}) {
    const Child child([&] {
      std::vector<Communicator> comms = in_process(3, {.timeout = 20s,
                                                       .backend = mode == 0 ? "cuda" : "nccl",
                                                       .blocking_communicators = mode == 2});
      drive(comms);
      std::vector<Communicator> parts =
          Collectives::split_communicators(comms, std::array{0, 0, 0});
      drive(parts);
    });
  }
}

TEST(GpuNccl, StartsNoThreadForACallInBlockingMode) {
  REQUIRE_SIMULATOR();
  for (const bool blocking : {false, true}) {
    GpuGroup group{"nccl"};
    group.options.blocking_communicators = blocking;
    run_on_gpus(group, [&](const GpuRank& own) {
      Communicator part = own.comm.split(0);
      for (const Collective collective : all_collectives())
        GpuRank{own.gpu, part}.check({collective, 100, DType::i32});
      EXPECT_EQ(ask_nccl_double("threads") == 0, blocking);
      own.all_reduce().wait();
      own.comm.barrier();
      if (own.gpu.rank == 0) die();
      EXPECT_FAILS(own.all_reduce().wait(), Code::peer_lost, {0});
    });
  }
}

TEST(GpuNccl, RegistersItsOwnMemoryAndFreesItAfterwards) {
  REQUIRE_SIMULATOR();
  run_on_gpus({"nccl", 2}, [](const GpuRank& own) {
    const auto calls_after_one_on = [&](Buffer buffer) {
      own.comm.all_reduce(buffer, own.executor()).wait();
      return ask_nccl_double("registered_calls");
    };
    Memory memory = Collectives("nccl").allocate(1000, own.gpu.rank);
    EXPECT_EQ(calls_after_one_on(memory.as(DType::i32)), 0);
    own.comm.register_memory(memory);
    own.comm.register_memory(Collectives("cuda").allocate(1000, own.gpu.rank));
    EXPECT_EQ(calls_after_one_on(memory.as(DType::i32)), 1);
    memory = {};
    SymmetricBuffer array = own.comm.allocate_on_device(100, DType::i32);
    own.comm.all_reduce(array, own.executor()).wait();
    EXPECT_EQ(ask_nccl_double("live_windows"), 1);
    EXPECT_EQ(ask_nccl_double("live_allocations"), 1);
    EXPECT_FAILS(array.peer(1 - own.gpu.rank), Code::unsupported, {}, {"cannot address"});
    // Dropped arrays are freed before the next allocation is tried.
    own.comm.allocate_on_device(100, DType::i32);
    EXPECT_THROW(own.comm.allocate_on_device(size_t{1} << 40, DType::u8), Error);
    EXPECT_EQ(ask_nccl_double("live_allocations"), 1);
    EXPECT_EQ(ask_nccl_double("live_windows"), 1);
    own.comm = {};
    EXPECT_EQ(ask_nccl_double("live_allocations"), 1);
    array = {};
    EXPECT_EQ(ask_nccl_double("live_allocations"), 0);
  });
}

// NCCL's kernels for windows would give a wrong sum.
TEST(GpuNccl, OffsetsThatDifferInAWindowAreAMismatch) {
  REQUIRE_SIMULATOR();
  run_on_gpus({"nccl"}, [](const GpuRank& own) {
    const SymmetricBuffer array = own.comm.allocate_on_device(100, DType::i32);
    own.comm.all_gather(array.slice(own.gpu.rank, 1), array.slice(0, 3), own.executor()).wait();
    EXPECT_FAILS(own.comm.all_reduce(array.slice(own.gpu.rank / 2, 9), own.executor()).wait(),
                 Code::mismatch, {2}, {"symmetric places"});
  });
}

TEST(GpuNccl, ChecksCallsAndNamesALateRankAcrossHosts) {
  REQUIRE_SIMULATOR();
  if (!Hosts::are_possible()) GTEST_SKIP() << "it needs network namespaces";
  for (const bool is_late : {false, true}) {
    const Gate failed;
    Hosts(2).run({0, 0, 1}, [&](Communicator& comm) {
      const Gpu gpu(comm.rank(), 3, comm.rank());
      CliqueId id = CliqueId::create_across_hosts();
      comm.broadcast({&id, sizeof(id), DType::u8}, 0);
      Communicator gpus = connect(id, comm.rank(), 3, {.timeout = 20s, .backend = "cuda"});
      const GpuRank own{gpu, gpus};
      own.check({.count = 100});
      gpus.group({Transfer::send(gpu.at(0, 1), (gpu.rank + 1) % 3),
                  Transfer::recv(gpu.at(8, 1), (gpu.rank + 2) % 3)},
                 own.executor())
          .wait();
      comm.barrier();
      if (is_late && gpu.rank == 1) return failed.await(2);
      const Buffer buffer = gpu.at(0, is_late || gpu.rank != 2 ? 6 : 5);
      EXPECT_FAILS(
          gpus.all_reduce(buffer, own.executor().with_timeout(gpu.rank == 2 ? 1s : 20s)).wait(),
          is_late ? Code::timeout : Code::mismatch, {is_late ? 1 : 2});
      failed.open();
    });
  }
}

TEST(GpuChoice, KernelsRunWhatSuitsThem) {
  REQUIRE_SIMULATOR();
  using enum Algorithm;
  using Expected = std::vector<std::pair<Scenario, Algorithm>>;
  const auto expect = [](const GpuGroup& group, const Expected& expected) {
    run_on_gpus(group, [&](const GpuRank& own) {
      for (const auto& [scenario, wanted] : expected) {
        own.check(scenario);
        EXPECT_EQ(own.comm.last_algorithm(), wanted) << scenario << ' ' << group.defect;
      }
    });
  };
  const Scenario small{.count = 100, .dtype = DType::i32};
  const Scenario large{.count = 40'000, .dtype = DType::i32};
  expect({"cuda"}, {{small, inlined},
                    {{.count = 4000}, inlined_two_shot},
                    {{Collective::reduce, 4000}, inlined_two_shot},
                    {{.count = 10'000}, one_shot},
                    {large, two_shot},
                    {{Collective::reduce_scatter, 4000}, one_shot},
                    {{Collective::all_gather, 100, DType::i16}, inlined},
                    {{.count = 1'100'000, .dtype = DType::i32, .in_place = true}, vendor},
                    {{.count = 100, .dtype = DType::u32}, vendor}});
  for (const Algorithm preferred : {one_shot, two_shot, multimem, vendor})
    expect({.backend = "cuda", .options = {.timeout = 60s, .algorithm = preferred}},
           {{small, preferred}});

  expect({.backend = "cuda", .options = {.timeout = 60s, .vendor_above = 400}},
         {{{.count = 100}, inlined}, {{.count = 101}, vendor}});

  const Options opted_in{.timeout = 60s, .multimem = true};
  expect({.backend = "cuda", .options = opted_in}, {{small, inlined}, {large, multimem}});
  expect({.backend = "cuda", .options = opted_in, .defect = "no_multicast"}, {{large, two_shot}});

  expect({.backend = "cuda", .defect = "no_nvlink"}, {{small, vendor}});
  expect({.backend = "cuda", .ranks = 2, .defect = "no_nvlink"}, {{small, inlined}});
  expect(
      {.backend = "cuda", .options = {.timeout = 60s, .reproducible = true}, .defect = "no_nvlink"},
      {{small, inlined}});
  EXPECT_FAILS(in_process(2, {.reproducible = true, .multimem = true}), Code::invalid_argument, {},
               {"changes the bits"});
}

TEST(GpuChoice, KernelsStandInHoweverNcclTurnsTheMachineDown) {
  REQUIRE_SIMULATOR();
  for (const char* defect : {"nccl_init", "nccl_internal", "nccl_cuda", "nccl_no_id"}) {
    run_on_gpus({.backend = "cuda", .ranks = 2, .defect = defect}, [](const GpuRank& own) {
      own.check({.count = 100});
      EXPECT_THAT(own.comm.to_string(), testing::HasSubstr("without NCCL, since"));
    });
  }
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
