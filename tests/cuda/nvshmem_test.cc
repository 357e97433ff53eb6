// The nvshmem backend: starting and finalizing the job, the heap, and the one-sided calls.
#include <cstring>

#include "backends.hpp"
#include "support/folder.hpp"

namespace unisono::test {
namespace {

template <class Result>
Result ask_double(const char* name) {
  return test_hook<Result()>("libnvshmem_host.so.3", name)();
}

uint64_t word_at(const Gpu& gpu, const uint64_t* word) {
  EXPECT_CUDA(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(gpu.at(512, 0).data()),
                            reinterpret_cast<CUdeviceptr>(word), 8, gpu.stream));
  uint64_t value = 0;
  std::memcpy(&value, gpu.download(512, 8).data(), 8);
  return value;
}

Buffer upload_word(const Gpu& gpu, uint64_t value) {
  const auto bytes = std::as_bytes(std::span(&value, 1));
  gpu.upload({bytes.begin(), bytes.end()}, 0);
  return gpu.at(0, 1, DType::u64);
}

TEST(GpuNvshmem, PutsGetsAndSignalsInATeam) {
  REQUIRE_MACHINE_FOR({"nvshmem"});
  run_on_gpus({"nvshmem"}, [](const GpuRank& own) {
    auto words = own.comm.allocate<uint64_t>(4);
    EXPECT_EQ(word_at(own.gpu, &words[3]), 0U);
    Communicator team = own.comm.split(0, -own.gpu.rank);
    const int next = (team.rank() + 1) % 3;
    const int previous = (team.rank() + 2) % 3;
    const Buffer mine = upload_word(own.gpu, 10 + team.rank());
    const Executor stream = own.executor();

    team.put(words.slice(1, 1), mine, next, stream);
    team.fence(stream);
    team.put_signal(words.slice(2, 1), mine, words.data(), 3, SignalOp::set, next, stream);
    team.quiet(stream);
    team.put_signal({}, {}, words.data(), 4, SignalOp::add, next, stream);
    team.wait_signal(words.data(), Compare::ge, 7, previous, stream);
    EXPECT_EQ(word_at(own.gpu, &words[1]), 10U + previous);
    EXPECT_EQ(word_at(own.gpu, &words[2]), 10U + previous);
    team.barrier(stream);
    team.get(words.slice(3, 1), words.slice(1, 1), next, stream);
    EXPECT_EQ(word_at(own.gpu, &words[3]), 10U + team.rank());
    EXPECT_EQ(word_at(own.gpu, &words.peer(2 - next)[1]), 10U + team.rank());

    const std::vector self{team.rank()};
    EXPECT_FAILS(team.put(words.slice(1, 1), mine, next), Code::unsupported, self, {"on(stream)"});
    EXPECT_FAILS(team.put({&words[3], 2}, words.slice(0, 2), next, stream), Code::invalid_argument,
                 self, {"symmetric"});
    EXPECT_FAILS(own.comm.split(own.gpu.rank).allocate<float>(1), Code::unsupported, {},
                 {"all its processes"});
    EXPECT_FAILS(own.comm.allocate<float>(own.gpu.rank == 1 ? 5 : 6), Code::mismatch, {1},
                 {"5 elements"});
  });
}

TEST(GpuNvshmem, ReclaimsArraysAndTeams) {
  REQUIRE_SIMULATOR();
  run_on_gpus({.backend = "nvshmem", .ranks = 2, .defect = "nvshmem_remote"},
              [](const GpuRank& own) {
                EXPECT_FAILS(own.comm.allocate<char>(1000).peer(1 - own.gpu.rank),
                             Code::unsupported, {}, {"put and get"});
                EXPECT_FAILS(own.comm.put(own.comm.allocate<float>(1).slice(0, 1), own.gpu.at(0, 1),
                                          1 - own.gpu.rank, own.executor()),
                             Code::invalid_argument, {own.gpu.rank}, {"distant"});
                own.comm.allocate<char>(1000);
                const auto before = ask_double<size_t>("nvshmem_double_heap_in_use");
                for (int i = 0; i < 20; ++i) {
                  own.comm.allocate<char>(1000);
                  own.comm.split(0);
                }
                EXPECT_EQ(ask_double<size_t>("nvshmem_double_heap_in_use"), before);
                // The communicator's team, and the last split's, which is destroyed when the next
                // team forms.
                EXPECT_EQ(ask_double<int>("nvshmem_double_live_teams"), 2);
                EXPECT_THROW(own.comm.allocate<char>(size_t{1} << 40), Error);
                own.check({.count = 10});
              });
}

TEST(GpuNvshmem, StartsOnceAfterFailedTriesAndAgainAfterFinalize) {
  REQUIRE_SIMULATOR();
  const Folder folder;
  run_ranks(Placement::processes, 2, [&](int rank) {
    const Gpu gpu(rank, 2, rank);
    const Options options{.timeout = 60s, .device = rank};
    Collectives nvshmem("nvshmem");
    nvshmem.initialize_topology({rank, 2, 1, file_store(folder.path)});
    for (const char* defect : {"nvshmem_id", "nvshmem_bootstrap", "nvshmem_device"}) {
      setenv("SIMULATOR_DEFECT", defect, 1);
      EXPECT_THROW(nvshmem.create_communicator(options), Error) << defect;
    }
    setenv("SIMULATOR_DEFECT", "", 1);
    for (int starts = 1; starts <= 2; ++starts) {
      for (int again = 0; again < 2; ++again) {
        Communicator comm = nvshmem.create_communicator(options);
        GpuRank{gpu, comm}.check({.count = 10});
        EXPECT_FAILS(nvshmem.finalize(options), Code::invalid_argument, {}, {"still alive"});
      }
      EXPECT_EQ(ask_double<int>("nvshmem_double_starts"), starts);
      nvshmem.finalize(options);
    }
  });
}

TEST(GpuNvshmem, AllocatesSymmetricMemoryWithNoCommunicator) {
  REQUIRE_MACHINE_FOR({"nvshmem", 2});
  const Folder folder;
  run_ranks(Placement::processes, 2, [&](int rank) {
    const Gpu gpu(rank, 2, rank);
    const Options options{.timeout = 60s, .device = rank};
    Collectives nvshmem("nvshmem");
    EXPECT_FAILS(nvshmem.allocate_symmetric(8), Code::invalid_argument, {}, {"topology"});
    EXPECT_FAILS(Collectives("cuda").allocate_symmetric(8), Code::unsupported, {},
                 {"communicator"});
    nvshmem.initialize_topology({rank, 2, 1, file_store(folder.path)});
    if (rank == 0) nvshmem.allocate(8);
    EXPECT_FALSE(nvshmem.is_initialized());
    {
      const SymmetricBuffer array = nvshmem.allocate_symmetric(8, options);
      EXPECT_TRUE(nvshmem.is_initialized());
      EXPECT_FAILS(nvshmem.allocate_symmetric(8 + rank, options), Code::mismatch, {1});
      auto* const word = static_cast<uint64_t*>(array.buffer().data());
      Communicator comm = nvshmem.create_communicator(options);
      comm.put({word, 1}, upload_word(gpu, 5 + rank), 1 - rank, on(gpu.stream));
      comm.barrier(on(gpu.stream));
      EXPECT_EQ(word_at(gpu, word), 6U - rank);
    }
    nvshmem.finalize(options);
    EXPECT_FALSE(nvshmem.is_initialized());
  });
  EXPECT_TRUE(Collectives().is_initialized());
}

TEST(GpuNvshmem, RefusesWhatWouldEndTheProcess) {
  REQUIRE_MACHINE_FOR({"nvshmem", 1});
  const Gate refused;
  run_on_gpus({.backend = "nvshmem", .ranks = 2, .devices = 1}, [&](const GpuRank& own) {
    auto words = own.comm.allocate<uint64_t>(1);
    own.comm.put(words, upload_word(own.gpu, 5), 1 - own.gpu.rank, own.executor());
    own.comm.quiet(own.executor());
    own.gpu.synchronize();
    own.comm.barrier();
    EXPECT_EQ(word_at(own.gpu, words.data()), 5U);
    EXPECT_FAILS(own.comm.wait_signal(words.data(), Compare::eq, 5, any_source, own.executor()),
                 Code::unsupported, {}, {"MPS"});
    EXPECT_FAILS(own.comm.split(0), Code::unsupported, {}, {"MPS"});
    own.comm.barrier();
    if (own.gpu.rank == 1) return refused.await();
    EXPECT_FAILS(own.all_reduce(), Code::unsupported, {0}, {"MPS"});
    refused.open();
  });
  const Child threads([] {
    const std::array<DeviceRank, 2> ranks{{{0, 0}, {0, 1}}};
    EXPECT_FAILS(Collectives("nvshmem").create_communicators({0, 1}, std::nullopt, ranks),
                 Code::unsupported, {}, {"a process for each rank"});
  });
}

}  // namespace
}  // namespace unisono::test
