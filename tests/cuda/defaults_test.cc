// What the cuda and nccl backends must get right with nothing set, on a machine at its worst.
#include <thread>

#include "backends.hpp"
#include "core/errors.hpp"

namespace unisono::test {
namespace {

using enum Code;

class OtherStream {
 public:
  OtherStream() { EXPECT_CUDA(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING)); }
  OtherStream(const OtherStream&) = delete;
  OtherStream& operator=(const OtherStream&) = delete;
  ~OtherStream() {
    EXPECT_CUDA(cuStreamSynchronize(stream));
    EXPECT_CUDA(cuStreamDestroy(stream));
  }

  CUstream stream = nullptr;
};

void order(CUstream first, CUstream second) {
  CUevent event = nullptr;
  EXPECT_CUDA(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  EXPECT_CUDA(cuEventRecord(event, first));
  EXPECT_CUDA(cuStreamWaitEvent(second, event, 0));
  EXPECT_CUDA(cuEventDestroy(event));
}

void delay(CUstream stream) {
  EXPECT_CUDA(
      cuLaunchHostFunc(stream, [](void* /*none*/) { std::this_thread::sleep_for(30ms); }, nullptr));
}

// Sums of two arrays of one shape, which only their order tells apart.
struct TwoSums {
  explicit TwoSums(const GpuRank& rank) : own(rank) {
    for (const size_t which : {0, 1})
      own.gpu.upload(reference::Data(4, static_cast<std::byte>(which + 1)), 64 * which);
  }
  void start(size_t which, CUstream stream) const {
    own.comm.all_reduce(own.gpu.at(64 * which, 1, DType::i32), on(stream));
  }
  void verify() const {
    for (const size_t which : {0, 1})
      EXPECT_EQ(own.gpu.download(64 * which, 1)[0], static_cast<std::byte>(3 * (which + 1)));
    EXPECT_TRUE(own.comm.health());
    own.comm.barrier();
  }

  const GpuRank& own;
};

class GpuDefaults : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { REQUIRE_MACHINE_FOR({GetParam()}); }

  static void run(const std::function<void(const GpuRank&)>& body, const char* defect = "",
                  std::chrono::milliseconds timeout = 20s) {
    run_on_gpus({.backend = GetParam(), .options = {.timeout = timeout}, .defect = defect}, body);
  }
};

INSTANTIATE_TEST_SUITE_P(, GpuDefaults, testing::Values("cuda", "nccl"),
                         [](const auto& backend) { return backend.param; });

TEST_P(GpuDefaults, ARankTakesItsCurrentDevice) {
  REQUIRE_MACHINE_FOR({GetParam(), 3, Placement::threads});
  for (const bool blocks : {true, false}) {
    const CliqueId id = CliqueId::create();
    run_ranks(Placement::processes, 2, [&](int rank) {
      const Gpu gpu(rank, 2, ordinal_for(2 - rank));
      Communicator comm = connect(id, rank, 2,
                                  {.timeout = 20s,
                                   .backend = GetParam(),
                                   .async_execution = !blocks,
                                   .blocking_creation = blocks});
      GpuRank{gpu, comm}.check({.count = 100, .dtype = DType::i32});
      EXPECT_THAT(comm.to_string(), testing::HasSubstr("on GPU " + std::to_string(2 - rank)));
      comm.all_reduce(Collectives(GetParam()).allocate(8).as(DType::i32), on(gpu.stream)).wait();
    });
  }
}

TEST_P(GpuDefaults, ABufferOrAStreamOfAnotherDeviceIsAnError) {
  REQUIRE_MACHINE_FOR({GetParam(), 4, Placement::threads});
  for (const bool is_buffer : {true, false}) {
    run([&](const GpuRank& own) {
      const Gpu other(0, 1, own.gpu.rank == 1 ? 3 : own.gpu.rank);
      const Buffer buffer = (is_buffer ? other : own.gpu).at(0, 8);
      EXPECT_FAILS(own.comm.all_reduce(buffer, on((is_buffer ? own.gpu : other).stream)).wait(),
                   invalid_argument, {1},
                   {is_buffer ? "a buffer is on GPU 3" : "the stream is on GPU 3", "drives GPU 1"});
    });
  }
}

TEST_P(GpuDefaults, CapturedCallsKeepTheirOrderAcrossStreams) {
  run([](const GpuRank& own) {
    const TwoSums sums(own);
    const OtherStream other;
    const Graph graph(own.gpu, [&] {
      order(own.gpu.stream, other.stream);
      delay(own.gpu.rank == 0 ? own.gpu.stream : other.stream);
      sums.start(0, own.gpu.stream);
      sums.start(1, other.stream);
      order(other.stream, own.gpu.stream);
    });
    graph.replay();
    sums.verify();
  });
}

TEST_P(GpuDefaults, ReplaysKeepTheirOrderWithOtherCalls) {
  for (const bool replays_first : {true, false}) {
    run([&](const GpuRank& own) {
      const TwoSums sums(own);
      const OtherStream other;
      const Graph graph(own.gpu, [&] { sums.start(0, own.gpu.stream); });
      delay(own.gpu.rank == 0 ? own.gpu.stream : other.stream);
      if (replays_first) graph.replay();
      sums.start(1, other.stream);
      if (!replays_first) graph.replay();
      EXPECT_CUDA(cuStreamSynchronize(other.stream));
      sums.verify();
    });
  }
}

TEST_P(GpuDefaults, CallsThatGoToNcclAreCompared) {
  using Call = std::function<Future(const GpuRank&, bool is_odd)>;
  const auto expect = [](const Call& call, const std::string& phrase) {
    run(
        [&](const GpuRank& own) {
          own.all_reduce().wait();
          EXPECT_FAILS(call(own, own.gpu.rank == 1).wait(), mismatch, {1}, {"#2", phrase});
        },
        "nccl_careless");
  };
  const auto at = [](const GpuRank& own, size_t count) { return own.gpu.at(0, count, DType::u32); };
  expect([&](const GpuRank& own,
             bool odd) { return own.comm.all_reduce(at(own, odd ? 5 : 6), own.executor()); },
         "rank 1 passed 5 elements, ranks 0 and 2 passed 6");
  expect(
      [&](const GpuRank& own, bool odd) {
        return own.comm.all_reduce(at(own, 6), odd ? Op::max : Op::sum, own.executor());
      },
      "op max");
  expect(
      [&](const GpuRank& own, bool odd) {
        return odd ? own.all_reduce(6) : own.comm.all_reduce(at(own, 6), own.executor());
      },
      "dtype i32");
  expect([&](const GpuRank& own,
             bool odd) { return own.comm.broadcast(at(own, 6), odd ? 2 : 0, own.executor()); },
         "root 2");
  expect([&](const GpuRank& own,
             bool odd) { return odd ? own.comm.barrier(own.executor()) : own.all_reduce(); },
         "called barrier");
  expect(
      [&](const GpuRank& own, bool odd) {
        return own.comm.all_reduce(at(own, 6), own.executor().with_label(odd ? "a" : "b"));
      },
      "label");
  expect(
      [&](const GpuRank& own, bool odd) {
        const Buffer blocks = at(own, odd ? 3 : 6);
        return own.comm.all_to_all(blocks, blocks, own.executor());
      },
      "rank 1 passed 1 element");
}

TEST_P(GpuDefaults, ASendIsComparedWithItsReceive) {
  run([](const GpuRank& own) {
    if (own.gpu.rank == 0)
      internal::caught([&] { own.comm.send(own.gpu.at(0, 5), 1, own.executor()).wait(); });
    if (own.gpu.rank == 1) {
      EXPECT_FAILS(own.comm.recv(own.gpu.at(0, 5, DType::i32), 0, own.executor()).wait(), mismatch,
                   {0, 1},
                   {"rank 0 sent 5 elements of f32, but rank 1 expected 5 elements of i32"});
    }
    eventually([&] { return !own.comm.health(); });
  });
}

TEST_P(GpuDefaults, AReplayTimesOutAndNamesTheLateRank) {
  const Gate failed;
  run([&](const GpuRank& own) {
    const Graph graph(own.gpu, [&] {
      own.comm.all_reduce(own.gpu.at(0, 8, DType::u32), own.executor().with_timeout(500ms));
    });
    own.comm.barrier();
    // The time-out is for each replay, and not for a run of them.
    for (int replay = 0; replay < 25; ++replay) {
      if (own.gpu.rank == 2) delay(own.gpu.stream);
      graph.replay();
    }
    own.gpu.synchronize();
    own.comm.barrier();
    if (own.gpu.rank == 1) return failed.await(2);
    graph.replay();
    own.gpu.synchronize();
    EXPECT_FAILS(throw own.comm.health().error.value(), timeout, {1}, {"all_reduce", "graph"});
    failed.open();
  });
}

TEST_P(GpuDefaults, ADeathEndsAWaitWhileTheDriverBlocks) {
  REQUIRE_SIMULATOR();
  run(
      [](const GpuRank& own) {
        own.all_reduce().wait();
        own.comm.barrier();
        if (own.gpu.rank == 0) std::this_thread::sleep_for(100ms), die();
        EXPECT_FAILS(own.all_reduce().wait(), peer_lost, {0});
      },
      "blocking_driver");
}

// The real NCCL may notice a death first, as a closed socket.
TEST_P(GpuDefaults, NcclsOwnErrorAfterADeathNamesTheDead) {
  REQUIRE_SIMULATOR();
  run([](const GpuRank& own) {
    own.comm.barrier();
    if (own.gpu.rank == 0) std::this_thread::sleep_for(10ms), die();
    setenv("SIMULATOR_DEFECT", "nccl_async", 1);
    EXPECT_FAILS(own.comm.recv(own.gpu.at(0, 1), 0, own.executor()).wait(), peer_lost, {0});
  });
}

TEST_P(GpuDefaults, AnOlderNcclStillRunsItsCalls) {
  REQUIRE_SIMULATOR();
  const Gate failed;
  run(
      [&](const GpuRank& own) {
        own.check({Collective::broadcast, 100});
        own.comm.allocate_on_device(10, DType::f32);
        // In blocking mode, a first send would wait for ever to connect.
        if (own.gpu.rank != 0) return failed.await();
        EXPECT_FAILS(own.comm.send(own.gpu.at(0, 1), 1, own.executor().with_timeout(200ms)).wait(),
                     timeout, {1});
        failed.open();
      },
      "nccl_2_26");
}

TEST_P(GpuDefaults, AnOlderDriverLosesOnlyTheKernels) {
  REQUIRE_SIMULATOR();
  run(
      [](const GpuRank& own) {
        own.check({.count = 100});
        Graph(own.gpu, [&] { own.all_reduce(); }).replay();
        own.gpu.synchronize();
        if (GetParam() == "cuda") {
          EXPECT_THAT(own.comm.to_string(), testing::HasSubstr("the driver is for CUDA 12.0"));
        }
      },
      "cuda_12");
}

TEST_P(GpuDefaults, NoThreadIsInsideNcclAsTheProcessExits) {
  REQUIRE_SIMULATOR();
  run_on_gpus({.backend = GetParam(), .ranks = 1, .defect = "nccl_slow_end"},
              [](const GpuRank& own) {
                own.comm = {};
                std::exit(0);
              });
}

TEST_P(GpuDefaults, AsyncExecutionReturnsBeforeACallIsEnqueued) {
  const Gate returned;
  run_on_gpus(
      {.backend = GetParam(), .options = {.timeout = 20s, .async_execution = true}},
      [&](const GpuRank& own) {
        own.gpu.upload({std::byte{2}}, 0);
        // The barrier, and NCCL as it connects, would both wait for rank 2.
        if (own.gpu.rank == 2) returned.await(2);
        own.comm.barrier();
        const Future sum = own.comm.all_reduce(own.gpu.at(0, 1, DType::u8), own.executor());
        own.comm.group({Transfer::send(own.gpu.at(0, 1, DType::u8), (own.gpu.rank + 1) % 3),
                        Transfer::recv(own.gpu.at(8, 1, DType::u8), (own.gpu.rank + 2) % 3)},
                       own.executor());
        returned.open();
        own.comm.submit([] {}).wait();
        EXPECT_EQ(own.gpu.download(8, 1)[0], std::byte{6});
        sum.wait();

        const Graph graph(
            own.gpu, [&] { own.comm.all_reduce(own.gpu.at(0, 1, DType::u8), own.executor()); });
        graph.replay();
        EXPECT_EQ(own.gpu.download(0, 1)[0], std::byte{18});
      });
}

TEST(GpuSameBits, EveryFloatReductionHasTheCpusBitsWithNothingSet) {
  using enum DType;
  run_on_gpus({.backend = "cuda", .defect = "nccl_in_order"}, [](const GpuRank& own) {
    uint64_t seed = 0;
    for (const Collective collective :
         {Collective::all_reduce, Collective::reduce, Collective::reduce_scatter}) {
      for (const DType dtype : {f8e4m3fn, f8e5m2, f16, bf16, f32, f64, c64, c128}) {
        for (const bool uneven : {false, true}) {
          own.check(
              {collective, 300, dtype, uneven ? Op::avg : Op::sum, false, uneven, uneven, ++seed});
          EXPECT_NE(own.comm.last_algorithm(), Algorithm::vendor) << to_string(dtype);
        }
      }
    }
    for (const size_t count : {20'000, 70'000}) own.check({Collective::reduce, count, bf16});
  });
}

}  // namespace
}  // namespace unisono::test
