// The kernels' results, through AllReducePlan and through direct launches.
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>

#include "core/token.hpp"
#include "cuda/driver/launch.hpp"
#include "gpu.hpp"

namespace unisono::test {
namespace {

using cuda::Strategy;

// With no strategy, these calls are small enough for packets.
using Choice = std::optional<Strategy>;

// Stages so small that most calls take several rounds of several blocks.
cuda::PlanOptions cramped(Choice strategy) {
  return {.strategy = strategy, .stage_bytes = 512, .max_blocks = 3};
}

cuda::CustomKernel example_kernel() {
  std::ostringstream ptx;
  ptx << std::ifstream("custom_kernel.ptx").rdbuf();
  return {ptx.str(), "custom_rotate", {1, 32}, 64 << 10};
}

class GpuResults : public testing::TestWithParam<Choice> {
 protected:
  void SetUp() override {
    if (GetParam() == Strategy::multimem && !has_switch_for(8))
      GTEST_SKIP() << "multimem needs 8 GPUs on a switch";
  }

  // Only multimem may add in a different order from the reference, so it gets exact values.
  static Case case_of(size_t count, uint64_t seed, DType dtype = DType::f32, Op op = Op::sum) {
    const bool exact = GetParam() == Strategy::multimem;
    return {count, dtype, op, seed, (!exact || dtype == DType::boolean) && seed % 2 == 0, exact};
  }
};

INSTANTIATE_TEST_SUITE_P(
    , GpuResults,
    testing::Values(Strategy::one_shot, Strategy::two_shot, Strategy::multimem, std::nullopt),
    [](const auto& strategy) {
      return (std::array{"oneshot", "twoshot", "multimem", "packets"}).at(strategy.index);
    });

TEST_P(GpuResults, EveryDTypeAndOpOnAnyNumberOfRanks) {
  for (const int ranks : {2, 3, 5, 8}) {
    run_planned({.ranks = ranks, .plan = cramped(GetParam())}, [](const PlannedRank& own) {
      uint64_t seed = 0;
      for (const DType dtype : reference::all_dtypes()) {
        for (const Op op : reference::all_ops()) {
          if (!own.plan.is_supported(dtype, op)) continue;
          for (const size_t count : {37, 70}) own.check(case_of(count, ++seed, dtype, op));
        }
      }
      EXPECT_GE(seed, GetParam() == Strategy::multimem ? 36U : 64U);
      own.finish();
    });
  }
}

TEST_P(GpuResults, AnyCountAndAlignmentInAnyPlacement) {
  for (const Placement placement : {Placement::threads, Placement::processes, Placement::mixed}) {
    run_planned({placement, 3, cramped(GetParam())}, [](const PlannedRank& own) {
      for (size_t count = 0; count <= 35; ++count) own.check(case_of(count, count, DType::bf16));
      for (const size_t count : {2000, 3, 1001}) own.check(case_of(count, count));
      own.finish();
    });
  }
}

// Launches of one to three blocks follow each other, so the blocks' round counters drift apart.
TEST_P(GpuResults, ManyCallsOfRandomSizes) {
  run_planned({.plan = cramped(GetParam())}, [](const PlannedRank& own) {
    for (uint64_t seed = 1; seed < 40 && !HasFailure(); ++seed) {
      const uint64_t word = internal::scramble(seed);
      own.check(case_of(word % (seed % 8 == 0 ? 7000 : 500), seed));
    }
    if (HasFailure()) own.comm.abort();
  });
}

TEST_P(GpuResults, GraphReplaysBetweenEagerCalls) {
  for (const bool async_stream : {false, true}) {
    cuda::PlanOptions options = cramped(GetParam());
    options.async = async_stream;
    run_planned({.ranks = 2, .plan = options}, [&](const PlannedRank& own) {
      const Gpu& gpu = own.gpu;
      constexpr size_t kAt = 1 << 20;
      const Graph graph(gpu, [&] {
        const Buffer buffer = gpu.at(kAt, 9, DType::i32);
        own.plan.execute(own.device, buffer, buffer, Op::sum, gpu.stream);
        own.plan.join(own.device, gpu.stream);
      });
      own.comm.barrier();
      for (uint64_t step = 0; step < (async_stream ? 50 : 1000) && !HasFailure(); ++step) {
        const std::array inputs{reference::random_values(DType::i32, 9, step),
                                reference::random_values(DType::i32, 9, ~step)};
        gpu.upload(inputs.at(gpu.rank), kAt);
        graph.replay();
        EXPECT_TRUE(gpu.download(kAt, 36) == reference::reduce(DType::i32, Op::sum, inputs))
            << step;
        if (step % 25 == 0) own.check(case_of(step, step));
      }
      own.finish();
      own.comm.barrier();
    });
  }
}

// The first test to run on real hardware.
TEST(GpuSmoke, TwoRanksAdd) {
  run_planned({.ranks = 2, .timeout = 20s}, [](const PlannedRank& own) {
    own.check({.count = 1000});
    own.finish();
  });
}

TEST(GpuPlan, ChoosesByItselfAtFullSize) {
  run_planned({.plan = {.multimem = is_simulated(), .max_blocks = is_simulated() ? 2U : 24U}},
              [](const PlannedRank& own) {
                own.check({.count = 5000, .dtype = DType::f16, .op = Op::avg});
                own.check({.count = 140'000, .op = Op::max, .seed = 1});
                own.check({.count = 140'000, .seed = 2, .exact = true});
                own.finish();
              });
}

TEST(GpuPlan, RunsACallersKernel) {
  cuda::PlanOptions options{.kernel = example_kernel()};
  run_planned({.plan = options}, [](const PlannedRank& own) {
    own.gpu.upload(reference::random_values(DType::f32, 301, own.gpu.rank), 0);
    own.execute(301);
    EXPECT_TRUE(own.gpu.download(0, 1204) ==
                reference::random_values(DType::f32, 301, (own.gpu.rank + 1) % 3));
  });
  options.kernel->name = "absent";
  run_planned({.ranks = 2, .plan = options, .initializes = false}, [](const PlannedRank& own) {
    EXPECT_FAILS(own.plan.initialize(own.device), Code::invalid_argument, {0, 1},
                 {"kernel 'absent'"});
  });
}

TEST(GpuPlan, TakesItsCliqueFromACache) {
  REQUIRE_SIMULATOR();
  const Child child([] {
    CliqueCache cliques(Collectives(), test_options());
    const CliqueKey key{5, 2};
    cuda::AllReducePlan plan(key);
    EXPECT_FAILS(plan.initialize(5), Code::invalid_argument, {}, {"prepare"});
    plan.prepare(cliques);
    EXPECT_FAILS(plan.initialize(0), Code::invalid_argument, {}, {"no local member"});
    EXPECT_FAILS(plan.join(5, nullptr), Code::invalid_argument, {}, {"initialize"});
    run_ranks(Placement::threads, 2, [&](int rank) {
      const DeviceId device = key.devices()[rank];
      const Gpu gpu(rank, 2, static_cast<int>(device));
      plan.initialize(device);
      plan.initialize(device);
      PlannedRank{gpu, plan, device, cliques.acquire(key)->communicator(device)}.check(
          {.count = 100});
    });
    EXPECT_FAILS(cuda::AllReducePlan({0}).prepare(cliques), Code::unsupported, {},
                 {"2 to 8 ranks"});
  });
}

TEST(GpuPlan, ShowsItsOptionsAndCanBeSwitchedOff) {
  const cuda::PlanOptions options{.async = true, .kernel = example_kernel(), .enabled = false};
  run_planned({.ranks = 2, .plan = options, .initializes = false}, [](const PlannedRank& own) {
    const cuda::PlanOptions& known = own.plan.options();
    EXPECT_TRUE(known.async && !known.multimem && !known.enabled);
    EXPECT_EQ(known.kernel->name, "custom_rotate");
    EXPECT_EQ(known.kernel->shared_bytes, 64U << 10);
    EXPECT_FALSE(own.plan.is_supported(DType::f32, Op::sum));
    EXPECT_FALSE(own.plan.suits(100, DType::f32, Op::sum));
    EXPECT_FAILS(own.plan.initialize(own.device), Code::unsupported, {}, {"enabled"});
  });
}

TEST(GpuPlan, SaysWhatSuitsItsDevicesBeforeItAllocates) {
  REQUIRE_SIMULATOR();
  const auto expect = [](const Setting& setting, const std::string& defect, bool small,
                         bool large) {
    run_planned(setting, [&](const PlannedRank& own) {
      // A defect in one process must decide for all ranks. `out_of_memory` makes any allocation
      // fail.
      const bool has_defect = setting.placement == Placement::threads || own.gpu.rank == 1;
      own.comm.barrier();
      if (own.gpu.rank == 1 || setting.placement != Placement::threads)
        setenv("SIMULATOR_DEFECT", ("out_of_memory," + (has_defect ? defect : "")).c_str(), 1);
      own.comm.barrier();
      EXPECT_EQ(own.plan.suits(1000, DType::f32, Op::sum), small) << defect;
      EXPECT_EQ(own.plan.suits(4 << 20, DType::f32, Op::sum), large) << defect;
      EXPECT_FALSE(own.plan.suits(4 << 20, DType::i32, Op::prod));
      EXPECT_FALSE(own.plan.suits(1000, DType::i16, Op::sum));
    });
  };
  for (const Placement placement : {Placement::threads, Placement::processes}) {
    Setting setting{.placement = placement, .initializes = false};
    expect(setting, "", true, true);
    for (const char* defect : {"no_peer_access", "no_nvlink", "no_nvml"})
      expect(setting, defect, false, false);
    setting.plan.multimem = true;
    expect(setting, "", true, true);
    expect(setting, "no_multicast", false, false);
    expect({placement, 2, {}, 60s, false}, "no_nvlink", true, false);
  }
}

TEST(GpuPlan, AnswersWhileAnotherDeviceInitializes) {
  const Gate started;
  run_planned({.ranks = 2, .timeout = 10s, .initializes = false}, [&](const PlannedRank& own) {
    if (own.gpu.rank == 0) {
      started.await();
      std::this_thread::sleep_for(50ms);
      EXPECT_TRUE(own.plan.suits(100, DType::f32, Op::sum));
    }
    started.open();
    own.plan.initialize(own.device);
    own.check({.count = 100});
  });
}

// The simulator starts blocks in any order. If ranks launched more blocks than can be resident, the
// resident ones would wait for peers' blocks that cannot start.
TEST(GpuPlan, LaunchesOnlyWhatCanBeResident) {
  REQUIRE_SIMULATOR();
  const Child child([] {
    setenv("SIMULATOR_MULTIPROCESSORS", "2", 1);
    run_planned({}, [](const PlannedRank& own) {
      own.check({.count = 30'000});
      own.finish();
    });
    cuda::PlanOptions options{.kernel = example_kernel()};
    options.kernel->dimensions.blocks = 3;
    run_planned({.ranks = 2, .plan = options, .initializes = false}, [](const PlannedRank& own) {
      EXPECT_FAILS(own.plan.initialize(own.device), Code::unsupported, {0, 1}, {"room for 2"});
    });
  });
}

// Two ranks on one device, whose round counters start just below a power of two. A caller's kernel
// alternates with our kernels on the same workspaces.
TEST(GpuKernels, RunOnTheCallersWorkspaces) {
  for (const int bits : {16, 31, 32}) {
    const Child child([&] {
      std::array<cuda::Workspace*, 2> workspaces{};
      const StartingLine ready;
      run_ranks(Placement::threads, 2, [&](int rank) {
        const Gpu gpu(rank, 2, ordinal_for(0));
        cuda::load_kernels();
        const cuda::CustomKernel example = example_kernel();
        CUmodule module = nullptr;
        CUfunction rotate = nullptr;
        EXPECT_CUDA(cuModuleLoadData(&module, example.ptx.c_str()));
        EXPECT_CUDA(cuModuleGetFunction(&rotate, module, example.name.c_str()));
        EXPECT_CUDA(cuFuncSetAttribute(rotate, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                       example.shared_bytes));
        cuda::Workspace start{};
        std::ranges::fill(start.rounds, (uint64_t{1} << bits) - 20);
        const auto bytes = std::as_bytes(std::span(&start, 1));
        gpu.upload({bytes.begin(), bytes.end()}, 1 << 20);
        workspaces.at(rank) = static_cast<cuda::Workspace*>(gpu.at(1 << 20, 0).data());
        void* status = nullptr;
        EXPECT_CUDA(cuMemHostAlloc(&status, sizeof(cuda::Status), CU_MEMHOSTALLOC_DEVICEMAP));
        ready.await(2);

        cuda::AllReduceArguments call{.rank = static_cast<uint32_t>(rank),
                                      .ranks = 2,
                                      .stage_bytes = 1024,
                                      .timeout_ns = 60'000'000'000,
                                      .status = new (status) cuda::Status(),
                                      .workspaces = {workspaces[0], workspaces[1]}};
        for (uint64_t seed = 0; seed < 40; ++seed) {
          check_on(gpu, {.count = 200, .seed = seed}, [&](ConstBuffer in, Buffer out) {
            call.in = in.data(), call.out = out.data(), call.count = out.count();
            cuda::run_all_reduce(gpu.stream, {2, 8}, static_cast<Strategy>(seed % 2), call);
          });
          gpu.upload(reference::random_values(DType::f32, 200, seed + rank), 0);
          call.in = call.out = gpu.at(0, 0).data();
          void* parameter = &call;
          EXPECT_CUDA(cuLaunchKernel(rotate, 1, 1, 1, 32, 1, 1, example.shared_bytes, gpu.stream,
                                     &parameter, nullptr));
          EXPECT_TRUE(gpu.download(0, 800) ==
                      reference::random_values(DType::f32, 200, seed + 1 - rank));
        }
        EXPECT_FALSE(cuda::find_fault(*call.status, 2));
        EXPECT_FAILS(cuda::run_all_reduce(gpu.stream, {25, 32}, Strategy::one_shot, call),
                     Code::invalid_argument, {}, {"blocks"});
        EXPECT_FAILS(cuda::run_all_reduce(gpu.stream, {1, 32}, Strategy::multimem, call),
                     Code::invalid_argument, {}, {"multicast"});
        ready.await(2);
        EXPECT_CUDA(cuMemFreeHost(status));
      });
    });
  }
}

// Flags are 32 bits, and memory that was never written holds the flag 0.
void run_across_the_wrap(Algorithm algorithm) {
  const Child child([&] {
    using cuda::kernels::PacketArea;
    constexpr size_t kWorkspaceAt = 1 << 20;
    constexpr size_t kPacketsAt = 2 << 20;
    std::array<const Gpu*, 2> gpus{};
    const StartingLine ready;
    run_ranks(Placement::threads, 2, [&](int rank) {
      const Gpu gpu(rank, 2, ordinal_for(0));
      gpus.at(rank) = &gpu;
      CUfunction kernel = internal::load_kernel_table()[internal::index_of_kernel(algorithm)];
      reference::Data start(kPacketsAt - kWorkspaceAt + sizeof(PacketArea));
      const uint32_t near_the_end = UINT32_MAX - 5;
      for (const size_t counter :
           {offsetof(PacketArea, calls), offsetof(PacketArea, packet_rounds)})
        std::memcpy(&start[kPacketsAt - kWorkspaceAt + counter], &near_the_end, 4);
      gpu.upload(start, kWorkspaceAt);
      void* status = nullptr;
      EXPECT_CUDA(cuMemHostAlloc(&status, sizeof(cuda::Status), CU_MEMHOSTALLOC_DEVICEMAP));
      cuda::AllReduceArguments group{.rank = static_cast<uint32_t>(rank),
                                     .ranks = 2,
                                     .timeout_ns = 60'000'000'000,
                                     .status = new (status) cuda::Status()};
      ready.await(2);
      for (int peer = 0; peer < 2; ++peer)
        group.workspaces[peer] =
            static_cast<cuda::Workspace*>(gpus.at(peer)->at(kWorkspaceAt, 0).data());

      // The call that has the flag 0 is the first to need more than one packet.
      const uint64_t first_long = algorithm == Algorithm::inlined ? 6 : 3;
      for (uint64_t seed = 1; seed <= 10; ++seed) {
        check_on(gpu, {.count = seed < first_long ? 1U : 1000U, .seed = seed},
                 [&](ConstBuffer in, Buffer out) {
                   auto arguments = internal::kernel_arguments(
                       group, internal::all_reduce_call(in, out, Op::sum, {}), algorithm, 1);
                   for (int peer = 0; peer < 2; ++peer)
                     arguments.packets[peer] =
                         static_cast<PacketArea*>(gpus.at(peer)->at(kPacketsAt, 0).data());
                   internal::launch_kernel(kernel, {1, 256}, 0, gpu.stream, &arguments);
                 });
      }
      ready.await(2);
    });
  });
}

TEST(GpuKernels, PacketsSurviveTheWrapOfTheirFlags) {
  run_across_the_wrap(Algorithm::inlined);
  run_across_the_wrap(Algorithm::inlined_two_shot);
}

// Rank 1 never comes, so the first launch is still waiting when the second starts.
TEST(GpuKernels, LaunchesThatOverlapOnACallersWorkspaceAreAnError) {
  const Child child([] {
    const std::array<Gpu, 2> gpus{{{0, 2, ordinal_for(0)}, {0, 2, ordinal_for(0)}}};
    cuda::load_kernels();
    void* status = nullptr;
    EXPECT_CUDA(cuMemHostAlloc(&status, sizeof(cuda::Status), CU_MEMHOSTALLOC_DEVICEMAP));
    cuda::AllReduceArguments call{.ranks = 2,
                                  .stage_bytes = 128,
                                  .timeout_ns = 20'000'000'000,
                                  .status = new (status) cuda::Status()};
    for (const size_t rank : {0, 1}) {
      gpus.at(rank).upload(reference::Data(sizeof(cuda::Workspace)), 0);
      call.workspaces[rank] = static_cast<cuda::Workspace*>(gpus.at(rank).at(0, 0).data());
    }
    for (const Gpu& gpu : gpus) cuda::run_all_reduce(gpu.stream, {1, 32}, Strategy::one_shot, call);
    for (const Gpu& gpu : gpus) gpu.synchronize();
    EXPECT_FAILS(throw cuda::find_fault(*call.status, 2).value(), Code::invalid_argument, {},
                 {"two calls ran on one workspace"});
  });
}

TEST(GpuKernels, SayWhatTheySupportAndHowToLaunch) {
  EXPECT_TRUE(cuda::is_supported(8, DType::bf16, Op::avg, Strategy::two_shot));
  EXPECT_TRUE(cuda::is_supported(2, DType::f16, Op::max, Strategy::multimem));
  EXPECT_FALSE(cuda::is_supported(2, DType::f32, Op::max, Strategy::multimem));
  EXPECT_FALSE(cuda::is_supported(9, DType::f32, Op::sum, Strategy::one_shot));
  EXPECT_FALSE(cuda::is_supported(2, DType::i32, Op::avg, Strategy::one_shot));
  EXPECT_FALSE(cuda::is_supported(2, DType::i16, Op::sum, Strategy::one_shot));
  EXPECT_THAT(cuda::launch_dimensions(0, DType::f32, 2, Strategy::one_shot),
              testing::FieldsAre(1, 32));
  EXPECT_THAT(cuda::launch_dimensions(16384, DType::f32, 4, Strategy::two_shot),
              testing::FieldsAre(2, 512));
  EXPECT_THAT(cuda::launch_dimensions(SIZE_MAX, DType::f64, 8, Strategy::one_shot),
              testing::FieldsAre(24, 512));
  EXPECT_FAILS(cuda::AllReducePlan({0, 1}, {.stage_bytes = 100}), Code::invalid_argument, {},
               {"128"});
}

}  // namespace
}  // namespace unisono::test
