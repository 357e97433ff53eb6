// The layer of `unisono nccl`, as a program sees it that opens NCCL and looks its functions up.
#include <nccl.h>

#include <thread>

#include "backends.hpp"

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define NCCL(name) reinterpret_cast<decltype(&name)>(dlsym(dlopen("libnccl.so.2", RTLD_NOW), #name))
#define EXPECT_NCCL(name, ...) EXPECT_EQ(NCCL(name)(__VA_ARGS__), ncclSuccess) << last_error()

namespace unisono::test {
namespace {

using testing::HasSubstr;

std::string last_error() { return NCCL(ncclGetLastError)(nullptr); }

// Polls until `comm` is not in progress, or with `for_error` until it has failed.
ncclResult_t state_of(ncclComm_t comm, bool for_error = false) {
  ncclResult_t state = ncclSuccess;
  eventually([&] {
    EXPECT_NCCL(ncclCommGetAsyncError, comm, &state);
    return state != ncclInProgress && (!for_error || state != ncclSuccess);
  });
  return state;
}

ncclConfig_t config_of(bool blocks) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  return config.blocking = blocks ? 1 : 0, config;
}

struct NcclRank {
  void* at(size_t offset) const { return gpu.at(offset, 0).data(); }

  ncclResult_t sum(size_t count, ncclDataType_t type = ncclFloat32) const {
    return NCCL(ncclAllReduce)(at(0), at(0), count, type, ncclSum, comm, gpu.stream);
  }

  // The double adds in another order, so only our kernels pass this.
  void check_bits(size_t count = 500) const {
    check_on(gpu, {.count = count, .dtype = DType::bf16}, [&](ConstBuffer in, Buffer out) {
      EXPECT_NCCL(ncclAllReduce, in.data(), out.data(), count, ncclBfloat16, ncclSum, comm,
                  gpu.stream);
    });
  }

  // A sum that goes to NCCL.
  void check_bytes() const {
    gpu.upload({std::byte{2}}, 0);
    EXPECT_THAT(sum(1, ncclUint8), testing::AnyOf(ncclSuccess, ncclInProgress));
    EXPECT_EQ(state_of(comm), ncclSuccess);
    EXPECT_EQ(gpu.download(0, 1)[0], static_cast<std::byte>(2 * gpu.size));
  }

  const Gpu& gpu;
  ncclComm_t comm;
};

class GpuLayer : public testing::Test {
 protected:
  void SetUp() override {
    if (dlsym(RTLD_DEFAULT, "ncclGroupEnd") == nullptr) GTEST_SKIP() << "it needs `unisono nccl`";
    REQUIRE_MACHINE_FOR({"nccl", 3, Placement::threads});
    setenv("SIMULATOR_DEFECT", "nccl_in_order,nccl_careless", 1);
    setenv("UNISONO_TIMEOUT", "20s", 1);
  }

  // Runs 3 processes that have the same id.
  static void with_id(const std::function<void(const Gpu&, ncclUniqueId)>& body) {
    const Shared<ncclUniqueId> id;
    const Gate is_made;
    run_ranks(Placement::processes, 3, [&](int rank) {
      const Gpu gpu(rank, 3, ordinal_for(rank));
      if (rank == 2) {
        EXPECT_NCCL(ncclGetUniqueId, &*id);
        is_made.open();
      }
      is_made.await();
      body(gpu, *id);
    });
  }

  // `body` must end the communicator.
  static void run(const std::function<void(const NcclRank&)>& body, bool blocks = true) {
    with_id([&](const Gpu& gpu, ncclUniqueId id) {
      ncclComm_t comm = nullptr;
      ncclConfig_t config = config_of(blocks);
      EXPECT_EQ(NCCL(ncclCommInitRankConfig)(&comm, 3, id, gpu.rank, &config),
                blocks ? ncclSuccess : ncclInProgress);
      ASSERT_EQ(state_of(comm), ncclSuccess) << last_error();
      body({gpu, comm});
    });
  }
};

TEST_F(GpuLayer, ReductionsHaveTheCpusBitsAndTheRestIsNccls) {
  for (const bool blocks : {true, false}) {
    run(
        [](const NcclRank& own) {
          for (const size_t count : {1, 500, 70'000}) own.check_bits(count);
          own.check_bytes();
          int size = 0;
          EXPECT_NCCL(ncclCommCount, own.comm, &size);
          EXPECT_EQ(size, 3);
          EXPECT_NCCL(ncclCommDestroy, own.comm);
        },
        blocks);
  }
}

TEST_F(GpuLayer, AGroupMixesKernelsSendsAndAnOpThatIsDestroyedInIt) {
  for (const bool blocks : {true, false}) {
    run(
        [](const NcclRank& own) {
          const auto& [gpu, comm] = own;
          const auto floats = [](std::vector<float> values) {
            const auto bytes = std::as_bytes(std::span(values));
            return reference::Data(bytes.begin(), bytes.end());
          };
          gpu.upload(floats({1, 1, static_cast<float>(gpu.rank), -1}), 0);
          float factor = 2;
          ncclRedOp_t op{};
          EXPECT_NCCL(ncclGroupStart);
          EXPECT_NCCL(ncclRecv, own.at(12), 1, ncclFloat32, (gpu.rank + 2) % 3, comm, gpu.stream);
          EXPECT_EQ(own.sum(1), ncclSuccess);
          EXPECT_NCCL(ncclRedOpCreatePreMulSum, &op, &factor, ncclFloat32, ncclScalarHostImmediate,
                      comm);
          EXPECT_NCCL(ncclAllReduce, own.at(4), own.at(4), 1, ncclFloat32, op, comm, gpu.stream);
          EXPECT_NCCL(ncclRedOpDestroy, op, comm);
          EXPECT_NCCL(ncclSend, own.at(8), 1, ncclFloat32, (gpu.rank + 1) % 3, comm, gpu.stream);
          NCCL(ncclGroupEnd)();
          EXPECT_EQ(state_of(comm), ncclSuccess);
          EXPECT_TRUE(gpu.download(0, 16) == floats({3, 6, static_cast<float>(gpu.rank),
                                                     static_cast<float>((gpu.rank + 2) % 3)}));
          EXPECT_NCCL(ncclCommDestroy, comm);
        },
        blocks);
  }
}

TEST_F(GpuLayer, AGroupHoldsUpAllOfItsStreams) {
  run([](const NcclRank& own) {
    const Gpu other(own.gpu.rank, 3, ordinal_for(own.gpu.rank));
    check_on(own.gpu, {.count = 70'000, .dtype = DType::bf16}, [&](ConstBuffer in, Buffer out) {
      EXPECT_NCCL(ncclGroupStart);
      void* scalar = other.at(0, 0).data();
      EXPECT_NCCL(ncclAllReduce, scalar, scalar, 1, ncclFloat32, ncclSum, own.comm, own.gpu.stream);
      EXPECT_NCCL(ncclAllReduce, in.data(), out.data(), 70'000, ncclBfloat16, ncclSum, own.comm,
                  other.stream);
      EXPECT_NCCL(ncclGroupEnd);
    });
    EXPECT_NCCL(ncclCommDestroy, own.comm);
  });
}

TEST_F(GpuLayer, AGroupWhoseStreamsCannotBeOrderedFails) {
  const StartingLine ready;
  run([&](const NcclRank& own) {
    const Gpu other(own.gpu.rank, 3, ordinal_for(own.gpu.rank));
    own.check_bits();
    ready.await(3);
    EXPECT_CUDA(cuStreamBeginCapture(own.gpu.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    EXPECT_NCCL(ncclGroupStart);
    for (const Gpu* gpu : {&own.gpu, &other}) {
      void* scalar = gpu->at(0, 0).data();
      NCCL(ncclAllReduce)(scalar, scalar, 1, ncclFloat32, ncclSum, own.comm, gpu->stream);
    }
    EXPECT_NE(NCCL(ncclGroupEnd)(), ncclSuccess);
    EXPECT_THAT(last_error(), HasSubstr("cannot order the streams"));
    CUgraph graph = nullptr;
    if (cuStreamEndCapture(own.gpu.stream, &graph) == CUDA_SUCCESS) cuGraphDestroy(graph);
    EXPECT_NCCL(ncclCommAbort, own.comm);
  });
}

TEST_F(GpuLayer, GroupedCallsKeepTheOrderOfUngroupedOnes) {
  run([](const NcclRank& own) {
    const auto& [gpu, comm] = own;
    ncclComm_t child = nullptr;
    EXPECT_NCCL(ncclCommSplit, comm, 0, gpu.rank, &child, nullptr);
    const Gpu other(gpu.rank, 3, ordinal_for(gpu.rank));
    void* byte = other.at(0, 0).data();
    check_on(gpu, {.count = 500, .dtype = DType::bf16}, [&](ConstBuffer in, Buffer out) {
      if (gpu.rank == 0) {
        EXPECT_NCCL(ncclGroupStart);
        EXPECT_NCCL(ncclSend, byte, 1, ncclUint8, 1, comm, gpu.stream);
      } else if (gpu.rank == 1) {
        EXPECT_NCCL(ncclRecv, byte, 1, ncclUint8, 0, comm, gpu.stream);
      }
      EXPECT_NCCL(ncclBcast, other.at(8, 0).data(), 1, ncclUint8, 0, child, gpu.stream);
      EXPECT_NCCL(ncclAllReduce, in.data(), out.data(), 500, ncclBfloat16, ncclSum, child,
                  gpu.stream);
      if (gpu.rank == 0) {
        EXPECT_NCCL(ncclGroupEnd);
      }
    });
    for (ncclComm_t each : {child, comm}) EXPECT_NCCL(ncclCommDestroy, each);
  });
}

TEST_F(GpuLayer, FinalizeWaitsForOurKernels) {
  for (const bool blocks : {true, false}) {
    run(
        [](const NcclRank& own) {
          if (own.gpu.rank == 0) std::this_thread::sleep_for(200ms);
          EXPECT_EQ(own.sum(16), ncclSuccess);
          NCCL(ncclCommFinalize)(own.comm);
          EXPECT_EQ(state_of(own.comm), ncclSuccess);
          EXPECT_EQ(cuStreamQuery(own.gpu.stream), CUDA_SUCCESS);
          EXPECT_NCCL(ncclCommDestroy, own.comm);
        },
        blocks);
  }
}

TEST_F(GpuLayer, RevokeEndsOurKernels) {
  const std::array<Gate, 3> has_started;
  const Gate is_free;
  run([&](const NcclRank& own) {
    has_started[own.gpu.rank].open();
    for (const Gate& gate : has_started) gate.await();
    if (own.gpu.rank == 0) {
      EXPECT_EQ(own.sum(16), ncclSuccess);
      EXPECT_NCCL(ncclCommRevoke, own.comm, NCCL_REVOKE_DEFAULT);
      own.gpu.download(0, 1);
      is_free.open();
    }
    is_free.await();
    if (own.gpu.rank != 0) {
      EXPECT_EQ(state_of(own.comm, true), ncclRemoteError);
      EXPECT_THAT(last_error(), HasSubstr("abort"));
    }
    EXPECT_NCCL(ncclCommAbort, own.comm);
  });
}

TEST_F(GpuLayer, ABadArgumentIsNcclsErrorAndHarmsNothing) {
  run([](const NcclRank& own) {
    EXPECT_EQ(NCCL(ncclBcast)(own.at(0), 1, ncclInt8, 7, own.comm, own.gpu.stream),
              ncclInvalidArgument);
    EXPECT_EQ(NCCL(ncclGroupEnd)(), ncclInvalidUsage);
    own.check_bits();
    EXPECT_NCCL(ncclCommDestroy, own.comm);
  });
}

TEST_F(GpuLayer, ASplitKeepsTheLayer) {
  for (const bool blocks : {true, false}) {
    run(
        [](const NcclRank& own) {
          std::array<ncclComm_t, 2> parts{};
          const std::array colors{4, own.gpu.rank == 1 ? NCCL_SPLIT_NOCOLOR : 0};
          for (const size_t i : {0, 1}) {
            EXPECT_NCCL(ncclCommSplit, own.comm, colors.at(i), 0, &parts.at(i), nullptr);
            EXPECT_EQ(state_of(own.comm), ncclSuccess);
          }
          EXPECT_NCCL(ncclCommDestroy, own.comm);
          NcclRank{own.gpu, parts[0]}.check_bits();
          EXPECT_EQ(parts[1] == nullptr, own.gpu.rank == 1);
          for (ncclComm_t part : parts) EXPECT_NCCL(ncclCommDestroy, part);
        },
        blocks);
  }
}

TEST_F(GpuLayer, OneThreadDrivesSeveralGpus) {
  for (const int way : {0, 1, 2}) {
    const Child child([&] {
      const std::array<Gpu, 3> gpus{{{0, 3, ordinal_for(0)}, {1, 3, 1}, {2, 3, 2}}};
      std::array<ncclComm_t, 3> comms{};
      // A non-blocking communicator needs no group.
      const auto on_all = [&](const std::function<void(const Gpu&, ncclComm_t&)>& call) {
        if (way != 2) NCCL(ncclGroupStart)();
        for (const Gpu& gpu : gpus) gpu.synchronize(), call(gpu, comms.at(gpu.rank));
        EXPECT_EQ(way != 2 ? NCCL(ncclGroupEnd)() : ncclSuccess, ncclSuccess);
        for (ncclComm_t comm : comms) EXPECT_EQ(state_of(comm), ncclSuccess) << last_error();
      };
      ncclUniqueId id;
      ncclConfig_t config = config_of(way != 2);
      EXPECT_NCCL(ncclGetUniqueId, &id);
      if (way == 0) {
        EXPECT_NCCL(ncclCommInitAll, comms.data(), 3, nullptr);
      } else {
        on_all([&](const Gpu& gpu, ncclComm_t& comm) {
          NCCL(ncclCommInitRankConfig)(&comm, 3, id, gpu.rank, &config);
        });
      }
      for (const ncclDataType_t type : {ncclInt32, ncclUint32}) {
        for (const Gpu& gpu : gpus) gpu.upload(reference::Data(4, std::byte{2}), 0);
        on_all([&](const Gpu& gpu, ncclComm_t comm) { NcclRank{gpu, comm}.sum(1, type); });
        for (const Gpu& gpu : gpus) EXPECT_EQ(gpu.download(0, 1)[0], std::byte{6});
      }
      for (ncclComm_t comm : comms) EXPECT_NCCL(ncclCommDestroy, comm);
    });
  }
}

TEST_F(GpuLayer, AGraphReplaysBothKindsOfCall) {
  run([](const NcclRank& own) {
    own.gpu.upload({std::byte{1}, {}, {}, {}}, 0);
    {
      const Graph graph(own.gpu, [&] { own.sum(1, ncclInt32), own.sum(1, ncclUint32); });
      graph.replay(), graph.replay();
      EXPECT_EQ(own.gpu.download(0, 1)[0], std::byte{81});
    }
    EXPECT_NCCL(ncclCommDestroy, own.comm);
  });
}

TEST_F(GpuLayer, AMismatchHoldsTheStreamUntilTheProgramAborts) {
  for (const ncclDataType_t type : {ncclInt32, ncclUint32}) {
    const StartingLine seen;
    run([&](const NcclRank& own) {
      own.check_bytes();
      own.sum(own.gpu.rank == 1 ? 5 : 6, type);
      EXPECT_EQ(state_of(own.comm, true), ncclInvalidUsage);
      EXPECT_THAT(last_error(), HasSubstr("rank 1 passed 5 elements"));
      if (own.gpu.rank == 1 && type == ncclInt32) {
        std::this_thread::sleep_for(100ms);
        EXPECT_EQ(cuStreamQuery(own.gpu.stream), CUDA_ERROR_NOT_READY);
      }
      seen.await(3);
      EXPECT_NCCL(ncclCommAbort, own.comm);
      own.gpu.synchronize();
      EXPECT_THAT(last_error(), HasSubstr("rank 1 passed 5 elements"));

      // Once the program has started afresh, our text does not hide NCCL's.
      ncclComm_t fresh = nullptr;
      EXPECT_NCCL(ncclCommInitAll, &fresh, 1, std::array{ordinal_for(own.gpu.rank)}.data());
      EXPECT_NCCL(ncclCommDestroy, fresh);
      EXPECT_EQ(NCCL(ncclGetVersion)(nullptr), ncclInvalidArgument);
      EXPECT_THAT(last_error(), HasSubstr("the version's address is null"));
    });
  }
}

TEST_F(GpuLayer, AProgramThatOnlySynchronisesLearnsOfADeath) {
  for (const ncclDataType_t type : {ncclInt32, ncclUint32}) {
    const StartingLine ready;
    run([&](const NcclRank& own) {
      own.check_bytes();
      ready.await(3);
      if (own.gpu.rank == 0) die();
      own.sum(1, type);
      own.gpu.synchronize();
      EXPECT_EQ(own.sum(1, type), ncclRemoteError);
      EXPECT_THAT(last_error(), HasSubstr("rank 0"));
      EXPECT_NCCL(ncclCommAbort, own.comm);
    });
  }
}

TEST_F(GpuLayer, ARankThatNeverMakesItsFirstCallIsNamed) {
  const Gate failed;
  setenv("UNISONO_TIMEOUT", "3s", 1);
  run([&](const NcclRank& own) {
    if (own.gpu.rank == 1) return failed.await(2), void(NCCL(ncclCommAbort)(own.comm));
    EXPECT_EQ(own.sum(1, ncclUint8), ncclRemoteError);  // NCCL waits in the call, to connect
    EXPECT_THAT(last_error(), HasSubstr("rank 1"));
    failed.open();
    EXPECT_NCCL(ncclCommAbort, own.comm);
  });
}

TEST_F(GpuLayer, ARankThatNeverComesToInitIsNamed) {
  setenv("UNISONO_TIMEOUT", "1s", 1);
  for (const bool blocks : {true, false}) {
    const StartingLine failed;
    with_id([&](const Gpu& gpu, ncclUniqueId id) {
      if (gpu.rank == 1) return failed.await(3);
      ncclComm_t comm = nullptr;
      ncclConfig_t config = config_of(blocks);
      const ncclResult_t result = NCCL(ncclCommInitRankConfig)(&comm, 3, id, gpu.rank, &config);
      EXPECT_EQ(blocks ? result : state_of(comm), ncclRemoteError);
      EXPECT_THAT(last_error(), HasSubstr("rank 1"));
      EXPECT_NCCL(ncclCommAbort, comm);
      failed.await(3);
    });
  }
}

TEST_F(GpuLayer, AnAbortEndsANonBlockingInit) {
  with_id([](const Gpu& gpu, ncclUniqueId id) {
    if (gpu.rank != 2) return;
    ncclComm_t comm = nullptr;
    ncclConfig_t config = config_of(false);
    EXPECT_EQ(NCCL(ncclCommInitRankConfig)(&comm, 3, id, 0, &config), ncclInProgress);
    const auto start = std::chrono::steady_clock::now();
    EXPECT_NCCL(ncclCommAbort, comm);
    EXPECT_LT(std::chrono::steady_clock::now() - start, 15s);
  });
}

TEST_F(GpuLayer, AnAbortAfterTheLastCallFailsNoPeer) {
  const Gate aborted;
  run([&](const NcclRank& own) {
    own.check_bits();
    if (own.gpu.rank == 0) return NCCL(ncclCommAbort)(own.comm), aborted.open();
    aborted.await();
    std::this_thread::sleep_for(50ms);
    EXPECT_EQ(state_of(own.comm), ncclSuccess);
    EXPECT_NCCL(ncclCommDestroy, own.comm);
  });
}

TEST_F(GpuLayer, IfOneRankCannotStartAllRunOnNcclAlone) {
  with_id([](const Gpu& gpu, ncclUniqueId id) {
    if (gpu.rank == 1) setenv("UNISONO_TIMEOUT", "soon", 1);
    ncclComm_t comm = nullptr;
    testing::internal::CaptureStderr();
    EXPECT_NCCL(ncclCommInitRank, &comm, 3, id, gpu.rank);
    EXPECT_THAT(testing::internal::GetCapturedStderr(),
                testing::AllOf(HasSubstr("NCCL alone"), HasSubstr("soon")));
    NcclRank{gpu, comm}.check_bytes();
    EXPECT_NCCL(ncclCommDestroy, comm);
  });
}

TEST_F(GpuLayer, ItsDlsymStillSeesTheCaller) {
  // From this program, the next library is the layer itself.
  Dl_info found{};
  ASSERT_NE(dladdr(dlsym(RTLD_NEXT, "ncclGroupEnd"), &found), 0);
  EXPECT_THAT(found.dli_fname, HasSubstr("libunisono_nccl.so"));
}

}  // namespace
}  // namespace unisono::test
