// Faults in the kernels and in their set-up: each must end the kernels, and name the rank at fault.
#include "gpu.hpp"

namespace unisono::test {
namespace {

using enum Code;

TEST(GpuFaults, AMismatchedCall) {
  const auto expect = [](const std::function<void(const PlannedRank&)>& odd,
                         const std::string& phrase) {
    run_planned({.plan = {.max_blocks = 2}}, [&](const PlannedRank& own) {
      own.gpu.rank == 1 ? odd(own) : own.execute(100);
      EXPECT_FAILS(own.finish(), mismatch, {1}, {phrase});
      EXPECT_FAILS(own.execute(100), mismatch, {1});
    });
  };
  expect([](const PlannedRank& own) { own.execute(0); },
         "rank 1 passed 0 elements, ranks 0 and 2 passed 100");
  expect([](const PlannedRank& own) { own.execute(5000); }, "5000 elements");
  expect([](const PlannedRank& own) { own.execute(100, DType::i32); }, "dtype i32");
  // The other ranks run the packet kernel, while this count takes a staged kernel.
  expect([](const PlannedRank& own) { own.execute(40'000); }, "40000 elements");
  expect([](const PlannedRank& own) { own.execute(100, DType::f32, Op::max); }, "op max");
}

TEST(GpuFaults, AnAbsentRank) {
  run_planned({.timeout = 2s}, [](const PlannedRank& own) {
    if (own.gpu.rank == 2) return;
    own.execute(100);
    EXPECT_FAILS(own.finish(), timeout, {2});
    EXPECT_FALSE(own.comm.health());
  });
}

TEST(GpuFaults, ARankThatDiesOrLeaves) {
  for (const bool dies : {true, false}) {
    run_planned({Placement::processes}, [&](const PlannedRank& own) {
      own.check({.count = 100});
      if (own.gpu.rank == 0 && dies) die();
      if (own.gpu.rank == 0) return;
      EXPECT_FAILS((own.execute(100), own.finish()), peer_lost, {0});
    });
  }
}

TEST(GpuFaults, AnAbortEndsQueuedKernelsToo) {
  run_planned({}, [](const PlannedRank& own) {
    for (int i = 0; own.gpu.rank != 1 && i < 5; ++i) own.execute(100);
    own.comm.barrier();
    if (own.gpu.rank == 1) own.comm.abort();
    EXPECT_FAILS(own.finish(), aborted, {1});
  });
}

TEST(GpuFaults, ABadArgument) {
  run_planned({}, [](const PlannedRank& own) {
    const auto call = [&] {
      own.plan.execute(own.device, own.gpu.at(0, 8), own.gpu.at(own.gpu.rank == 2 ? 4 : 0, 8),
                       Op::sum, own.gpu.stream);
      own.finish();
    };
    EXPECT_FAILS(call(), invalid_argument, {2}, {"overlaps"});
  });
}

TEST(GpuFaults, AKernelThatCrashes) {
  if (!is_simulated()) GTEST_SKIP() << "it would spoil the context";
  run_planned({}, [](const PlannedRank& own) {
    const Buffer buffer =
        own.gpu.rank == 1 ? Buffer(reinterpret_cast<float*>(16), 8) : own.gpu.at(0, 8);
    EXPECT_FAILS(
        (own.plan.execute(own.device, buffer, buffer, Op::sum, own.gpu.stream), own.finish()),
        Code::system, {1}, {"its GPU has failed"});
  });
}

TEST(GpuSetUp, OneRanksCauseReachesAllAndTheyMayTryAgain) {
  REQUIRE_SIMULATOR();
  const auto expect = [](const char* defect, Code code, const std::vector<int>& ranks,
                         const std::string& phrase) {
    run_planned({Placement::processes, 2, {.multimem = true}, 2s, false},
                [&](const PlannedRank& own) {
                  if (own.gpu.rank == 1) setenv("SIMULATOR_DEFECT", defect, 1);
                  EXPECT_FAILS(own.plan.initialize(own.device), code, ranks, {phrase});
                  unsetenv("SIMULATOR_DEFECT");
                  own.plan.initialize(own.device);
                  own.check({.count = 100});
                });
  };
  expect("no_driver", unsupported, {1}, "CUDA_ERROR_NO_DEVICE");
  expect("out_of_memory", out_of_memory, {1}, "cannot allocate");
  expect("no_peer_access", unsupported, {1}, "cannot reach that of rank 0");
  expect("no_multicast", unsupported, {1}, "no multicast");
  expect("dropped_writes", unsupported, {0}, "writes do not reach");
}

}  // namespace
}  // namespace unisono::test
