// What every GPU backend does, beyond giving the right results.
#include "backends.hpp"

#include <thread>

#include <unisono/unisono.h>

#include "api/c/handles.hpp"
#include "core/activity.hpp"
#include "support/folder.hpp"

namespace unisono::test {
namespace {

class GpuBackends : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { REQUIRE_MACHINE_FOR({GetParam()}); }

  static void run(const std::function<void(const GpuRank&)>& body,
                  const Options& options = test_options()) {
    run_on_gpus({.backend = GetParam(), .options = options}, body);
  }

  // Runs a body that ends in a failure. NVSHMEM's kernels cannot be ended, so its streams stay
  // blocked after a fault, and the process exits without waiting for them.
  static void run_to_failure(const std::function<void(const GpuRank&)>& body,
                             const Options& options = test_options()) {
    run(
        [&](const GpuRank& own) {
          body(own);
          if (GetParam() != "nvshmem") return own.gpu.synchronize();
          own.comm = {};
          std::fflush(nullptr);
          _exit(HasFailure() ? 1 : 0);
        },
        options);
  }
};

INSTANTIATE_TEST_SUITE_P(, GpuBackends, testing::Values("cuda", "nccl", "nvshmem"),
                         [](const auto& backend) { return backend.param; });

TEST_P(GpuBackends, TakeHostMemoryWithoutAStream) {
  run([](const GpuRank& own) {
    expect_usable(own.comm);
    EXPECT_EQ(own.comm.last_algorithm(), Algorithm::inlined);
    EXPECT_THAT(own.comm.to_string(), testing::HasSubstr(GetParam() + " on GPU"));
    EXPECT_EQ(Collectives(GetParam()).allocate(1000).bytes(), 1000U);
    EXPECT_EQ(own.executor().with_timeout(1s).stream(), own.gpu.stream);
    EXPECT_EQ(on(nullptr).stream(), nullptr);
    EXPECT_EQ(async.stream(), std::nullopt);
  });
}

TEST_P(GpuBackends, SplitIntoPartsThatOutliveTheParent) {
  run([](const GpuRank& own) {
    Communicator part = own.comm.split(own.gpu.rank == 1 ? no_color : 7, -own.gpu.rank);
    Communicator alone = own.comm.split(own.gpu.rank);
    own.check({.count = 100, .dtype = DType::i32});
    own.comm = {};
    GpuRank{own.gpu, alone}.check({.count = 100});
    ASSERT_EQ(static_cast<bool>(part), own.gpu.rank != 1);
    if (!part) return;
    EXPECT_EQ(part.rank(), own.gpu.rank == 0 ? 1 : 0);
    for (const Collective collective : all_collectives())
      GpuRank{own.gpu, part}.check({collective, 100, DType::i32});
  });
}

TEST_P(GpuBackends, KeepTheOrderOfCollectivesAcrossStreams) {
  run([](const GpuRank& own) {
    CUstream other = nullptr;
    EXPECT_CUDA(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
    reference::Data one(4);
    one[0] = std::byte{1};
    own.gpu.upload(one, 0);
    std::atomic<int> completed = 0;
    for (int i = 0; i < 4; ++i) {
      own.comm.all_reduce(own.gpu.at(0, 1, DType::i32), on(i % 2 == 0 ? other : own.gpu.stream))
          .on_done([&](const Error* error) { completed += error == nullptr ? 1 : 0; });
    }
    own.comm = {};
    EXPECT_EQ(completed, 4);
    EXPECT_EQ(own.gpu.download(0, 4)[0], std::byte{81});
    EXPECT_CUDA(cuStreamDestroy(other));
  });
}

TEST_P(GpuBackends, TakeTheDefaultStreams) {
  run([](const GpuRank& own) {
    own.gpu.upload({std::byte{1}}, 0);
    for (CUstream stream : {CUstream(), CU_STREAM_PER_THREAD})
      own.comm.all_reduce(own.gpu.at(0, 1, DType::u8), on(stream)).wait();
    EXPECT_EQ(own.gpu.download(0, 1)[0], std::byte{9});
  });
}

TEST_P(GpuBackends, ReplayAGraphBetweenEagerCalls) {
  run([](const GpuRank& own) {
    constexpr size_t kAt = 1 << 20;
    const Gpu& gpu = own.gpu;
    const Graph graph(gpu, [&] {
      EXPECT_TRUE(own.comm.all_reduce(gpu.at(kAt + 1, 9, DType::i32), own.executor()).ready());
    });
    for (uint64_t step = 0; step < 100 && !HasFailure(); ++step) {
      std::vector<reference::Data> inputs(3);
      for (int rank = 0; rank < 3; ++rank)
        inputs[rank] = reference::random_values(DType::i32, 9, (step * 3) + rank);
      gpu.upload(inputs[gpu.rank], kAt + 1);
      graph.replay();
      EXPECT_TRUE(gpu.download(kAt + 1, 36) == reference::reduce(DType::i32, Op::sum, inputs));
      if (step % 10 == 0) own.check({.count = step, .dtype = DType::i64});
    }
    own.comm.barrier();
  });
}

TEST_P(GpuBackends, StartWithoutBlocking) {
  Options options = test_options();
  options.async_execution = true;
  options.blocking_creation = false;
  run(
      [](const GpuRank& own) {
        own.check({.count = 100, .dtype = DType::i32});
        own.comm.barrier().wait();
        own.comm.abort();
        const Future future = own.all_reduce();
        EXPECT_THROW(future.wait(), Error);
      },
      options);
}

TEST_P(GpuBackends, RunFromC) {
  run([](const GpuRank& own) {
    unisono_comm comm{std::move(own.comm)};
    unisono_executor* executor = nullptr;
    unisono_future* future = nullptr;
    own.gpu.upload({std::byte{5}}, 0);
    void* data = own.gpu.at(0, 0).data();
    ASSERT_EQ(unisono_executor_create(&executor), UNISONO_OK);
    EXPECT_EQ(unisono_executor_set_stream(executor, own.gpu.stream), UNISONO_OK);
    EXPECT_EQ(unisono_all_reduce(&comm, data, data, 1, UNISONO_U8, UNISONO_SUM, executor, nullptr),
              UNISONO_OK);
    ASSERT_EQ(unisono_all_reduce(&comm, data, data, 1, UNISONO_U8, UNISONO_SUM, executor, &future),
              UNISONO_OK);
    EXPECT_EQ(unisono_future_wait(future), UNISONO_OK);
    EXPECT_EQ(own.gpu.download(0, 1)[0], std::byte{45});
    unisono_array* array = nullptr;
    EXPECT_EQ(unisono_allocate_on_device(&comm, 4, UNISONO_U8, &array), UNISONO_OK);
    EXPECT_EQ(unisono_all_reduce(&comm, unisono_array_data(array), data, 1, UNISONO_U8, UNISONO_SUM,
                                 executor, nullptr),
              UNISONO_OK);
    EXPECT_EQ(own.gpu.download(0, 1)[0], std::byte{0});
    unisono_array_destroy(array);
    unisono_future_destroy(future);
    unisono_executor_destroy(executor);
  });
}

TEST_P(GpuBackends, NameALateRank) {
  const Gate failed;
  run_to_failure([&](const GpuRank& own) {
    own.all_reduce().wait();
    if (own.gpu.rank == 1) return failed.await(2);
    const Buffer buffer = own.gpu.at(0, 100, DType::i32);
    EXPECT_FAILS(own.comm.all_reduce(buffer, own.executor().with_timeout(1s)).wait(), Code::timeout,
                 {1});
    EXPECT_FAILS(own.all_reduce(), Code::timeout, {1});
    EXPECT_FALSE(own.comm.health());
    failed.open();
  });
}

TEST_P(GpuBackends, NameARankThatDiesOrLeaves) {
  for (const bool dies : {true, false}) {
    run_to_failure([&](const GpuRank& own) {
      own.all_reduce().wait();
      own.comm.barrier();
      if (own.gpu.rank == 0 && dies) die();
      if (own.gpu.rank == 0) return void(own.comm = {});
      EXPECT_FAILS(own.all_reduce().wait(), Code::peer_lost, {0});
    });
  }
}

TEST_P(GpuBackends, ShrinkAroundADeadRank) {
  run_to_failure([](const GpuRank& own) {
    own.all_reduce().wait();
    own.comm.barrier();
    if (own.gpu.rank == 0) die();
    EXPECT_THROW(own.all_reduce().wait(), Error);
    if (GetParam() == "nvshmem") {
      EXPECT_FAILS(own.comm.shrink(), Code::unsupported, {}, {"NVSHMEM"});
      return;
    }
    own.gpu.synchronize();
    Communicator next = own.comm.shrink();
    EXPECT_THAT(next.parent_ranks(), testing::ElementsAre(1, 2));
    for (const Collective collective : all_collectives())
      GpuRank{own.gpu, next}.check({collective, 100, DType::i32});
  });
}

TEST_P(GpuBackends, ShrinkWithoutALivingRank) {
  const Gate formed;
  run_to_failure([&](const GpuRank& own) {
    if (GetParam() == "nvshmem") return;
    if (own.gpu.rank == 1) return formed.await(2);
    Communicator next = own.comm.shrink_without({1});
    EXPECT_THAT(next.parent_ranks(), testing::ElementsAre(0, 2));
    GpuRank{own.gpu, next}.check({Collective::all_reduce, 100, DType::i32});
    formed.open();
  });
}

TEST_P(GpuBackends, GrowByANewcomer) {
  const Folder folder;
  run([&](const GpuRank& own) {
    const auto store = file_store(folder.path);
    if (GetParam() == "nvshmem") {
      EXPECT_FAILS(own.comm.grow(0, store), Code::unsupported, {0, 1, 2}, {"NVSHMEM"});
      return;
    }
    Options options = internal::Access::engine(own.comm).options();
    options.backend.clear();
    Communicator pair = own.comm.split(own.gpu.rank < 2 ? 0 : no_color);
    Communicator grown = pair ? pair.grow(1, store) : join(store, options);
    EXPECT_THAT(grown.to_string(), testing::HasSubstr(GetParam() + " on GPU"));
    for (const Collective collective : all_collectives())
      GpuRank{own.gpu, grown}.check({collective, 100, DType::i32});
    if (pair) GpuRank{own.gpu, pair}.check({.count = 100, .dtype = DType::i32});
  });
}

TEST_P(GpuBackends, PublishTheirWaitsAndTotals) {
  const Gate seen;
  run([&](const GpuRank& own) {
    own.all_reduce().wait();
    const Statistics before = own.comm.statistics();
    const auto& wait = internal::Access::engine(own.comm).backend().health().activity()->for_stream;
    if (own.gpu.rank == 2) seen.await(2);
    const Future call = own.all_reduce();
    if (own.gpu.rank != 2) eventually([&] { return wait.since != 0 && wait.sequence == 2; });
    seen.open();
    call.wait();
    eventually([&] { return wait.since == 0; });
    EXPECT_EQ(own.comm.statistics().calls - before.calls, 1U);
    EXPECT_EQ(own.comm.statistics().bytes - before.bytes, 400U);
  });
}

TEST_P(GpuBackends, RefuseAReductionOfYourOwnOnAStream) {
  run_on_gpus({.backend = GetParam(), .ranks = 1}, [](const GpuRank& own) {
    EXPECT_FAILS(own.comm.all_reduce(own.gpu.at(0, 1, DType::i32),
                                     Reduction::of<int>("sum", std::plus()), own.executor()),
                 Code::unsupported, {0}, {"only on host memory"});
  });
}

TEST_P(GpuBackends, EndAWaitOnAnInterrupt) {
  static thread_local bool is_interrupted = false;
  Options options = test_options();
  options.interrupted = [] { return is_interrupted; };
  // NCCL's first call waits on the host to connect, and a later one on the GPU.
  for (const bool is_first : {true, false}) {
    const Gate ended;
    run_to_failure(
        [&](const GpuRank& own) {
          if (!is_first) own.all_reduce().wait();
          own.comm.barrier();
          if (own.gpu.rank != 1) return ended.await();
          is_interrupted = true;
          EXPECT_FAILS(own.all_reduce().wait(), Code::aborted, {1}, {"interrupted"});
          ended.open();
        },
        options);
  }
}

TEST_P(GpuBackends, LeaveAnotherThreadsCaptureAlone) {
  run([](const GpuRank& own) {
    Communicator part = own.comm.split(0);
    GpuRank{own.gpu, part}.all_reduce().wait();
    const auto destroy_elsewhere = [&] { std::jthread([&] { part = {}; }); };
    Graph(own.gpu, destroy_elsewhere, CU_STREAM_CAPTURE_MODE_GLOBAL).replay();
    own.check({.count = 100, .dtype = DType::i32});
  });
}

TEST_P(GpuBackends, AllocateOnTheDevice) {
  run([](const GpuRank& own) {
    auto array = own.comm.allocate_on_device<int32_t>(20'000);
    const auto download = [&] {
      EXPECT_CUDA(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(own.gpu.at(0, 0).data()),
                                reinterpret_cast<CUdeviceptr>(array.data()), 80'000,
                                own.gpu.stream));
      return own.gpu.download(0, 80'000);
    };
    EXPECT_TRUE(download() == reference::Data(80'000));
    EXPECT_CUDA(cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(array.data()), 1 + own.gpu.rank,
                                80'000, own.gpu.stream));
    own.comm.all_reduce(array, own.executor()).wait();
    EXPECT_TRUE(download() == reference::Data(80'000, std::byte{6}));
    EXPECT_FAILS(own.comm.allocate_on_device<float>(own.gpu.rank == 1 ? 5 : 6), Code::mismatch, {1},
                 {"5 elements"});
    EXPECT_FAILS(own.comm.allocate_on_device<char>(size_t{1} << 42), Code::out_of_memory,
                 {0, 1, 2});
    EXPECT_TRUE(own.comm.allocate_on_device<float>(0).empty());
  });
}

TEST_P(GpuBackends, FinishACallThatIsOnlyPolled) {
  run([](const GpuRank& own) {
    own.gpu.upload({std::byte{2}}, 0);
    const Future future = own.comm.all_reduce(own.gpu.at(0, 1, DType::u8), own.executor());
    eventually([&] { return future.ready(); });
    EXPECT_EQ(own.gpu.download(0, 1)[0], std::byte{6});
  });
}

TEST_P(GpuBackends, EndPendingCallsOnAnAbort) {
  const Gate enqueued;
  run_to_failure([&](const GpuRank& own) {
    own.all_reduce().wait();
    if (own.gpu.rank == 2) return enqueued.await(2), own.comm.abort();
    const std::array futures{own.all_reduce(), own.all_reduce()};
    enqueued.open();
    for (const Future& future : futures) EXPECT_FAILS(future.wait(), Code::aborted, {2});
  });
}

TEST_P(GpuBackends, TellAllOfOneRanksBadArgument) {
  run_to_failure([](const GpuRank& own) {
    const Buffer out = own.gpu.at(own.gpu.rank == 1 ? 4 : 0, 8);
    EXPECT_FAILS(own.comm.all_reduce(own.gpu.at(0, 8), out, own.executor()).wait(),
                 Code::invalid_argument, {1}, {"overlaps"});
  });
}

TEST_P(GpuBackends, GiveTheCpusBitsOrRefuseIfReproducible) {
  Options options = test_options();
  options.reproducible = true;
  const Gate refused;
  run(
      [&](const GpuRank& own) {
        own.check({Collective::reduce_scatter, 100, DType::i64});
        own.check({Collective::all_gather, 100});
        for (int form = 0; GetParam() == "cuda" && form < 3; ++form) {
          own.check({form == 0 ? Collective::all_reduce : Collective::reduce_scatter, 1000,
                     DType::bf16, Op::avg, false, form == 2, true});
        }
        if (GetParam() == "cuda") return own.check({Collective::reduce, 100});
        own.comm.barrier();
        if (own.gpu.rank != 0) return refused.await();
        EXPECT_FAILS(own.comm.reduce(own.gpu.at(0, 8), 0, own.executor()), Code::unsupported, {0},
                     {"reproducible"});
        refused.open();
      },
      options);
}

TEST_P(GpuBackends, NameTheRankWhoseSetUpIsWrong) {
  const CliqueId id = CliqueId::create();
  run_ranks(Placement::processes, 3, [&](int rank) {
    Options options{.timeout = 60s, .backend = GetParam(), .device = rank == 2 ? 99 : 0};
    EXPECT_FAILS(connect(id, rank, 3, options), Code::invalid_argument, {2}, {"no GPU 99"});
    options.device = 0;
    options.reproducible = rank == 1;
    EXPECT_FAILS(connect(id, rank, 3, options), Code::mismatch, {1}, {"reproducible"});
  });
}

}  // namespace
}  // namespace unisono::test
