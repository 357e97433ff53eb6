// Every kernel that ships, with each collective that it runs, through the cuda backend.
#include "backends.hpp"
#include "core/token.hpp"

namespace unisono::test {
namespace {

using enum Algorithm;
using reference::Data;

constexpr std::array kCollectives{Collective::all_reduce, Collective::reduce_scatter,
                                  Collective::all_gather};

GpuGroup group_for(Algorithm algorithm, int ranks, Placement placement = Placement::threads) {
  GpuGroup group{"cuda", ranks, placement};
  group.options.algorithm = algorithm;
  // Keep NCCL from starting: these tests do not use it, and its start takes time.
  group.defect = "nccl_no_id";
  return group;
}

// Makes a call three times with no wait between, at the same offsets of a symmetric array on all
// ranks. Expects the reference's bits in the output, and all other bytes unchanged.
void check_in(const SymmetricBuffer& array, const GpuRank& own, const Scenario& scenario) {
  const internal::Shape& shape = shape_of(scenario.collective);
  const int rank = own.gpu.rank;
  const size_t block = scenario.count * size_of(scenario.dtype);
  const size_t in_blocks = shape.in.per_rank ? own.gpu.size : 1;
  const size_t out_blocks = shape.out.per_rank ? own.gpu.size : 1;
  const size_t start = scenario.seed % 2 == 0 ? 64 : 64 + (scenario.seed % 16);
  const size_t in = start + (scenario.in_place && out_blocks > 1 ? rank * block : 0);
  const size_t out = !scenario.in_place ? (2 * start) + ((in_blocks * block + 15) / 16 * 16)
                                        : start + (in_blocks > 1 ? rank * block : 0);
  const auto values = [&](int from, size_t to) {
    return (scenario.exact ? reference::exact_values : reference::hostile_values)(
        scenario.dtype, scenario.count, (scenario.seed * 64) + (from * 8) + to);
  };

  Data memory(std::max(in + (in_blocks * block), out + (out_blocks * block)) + 64, std::byte{0xa5});
  for (size_t to = 0; to < in_blocks; ++to)
    std::ranges::copy(values(rank, to), &memory[in + (to * block)]);
  own.gpu.upload(memory, 0);
  auto* const data = static_cast<std::byte*>(array.buffer().data());
  const auto copy = [&](void* to, void* from) {
    EXPECT_CUDA(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to),
                              reinterpret_cast<CUdeviceptr>(from), memory.size(), own.gpu.stream));
  };
  const Buffer input(data + in, in_blocks * scenario.count, scenario.dtype);
  const Buffer output(data + out, out_blocks * scenario.count, scenario.dtype);
  for (int again = 0; again < 3; ++again) {
    copy(data, own.gpu.at(0, 0).data());
    if (shape.in.per_rank) {
      own.comm.reduce_scatter(input, output, scenario.op, own.executor());
    } else if (shape.out.per_rank) {
      own.comm.all_gather(input, output, own.executor());
    } else {
      own.comm.all_reduce(input, output, scenario.op, own.executor());
    }
  }
  copy(own.gpu.at(0, 0).data(), data);
  const Data after = own.gpu.download(0, memory.size());

  std::vector<Data> terms;
  Data expected;
  for (int from = 0; from < own.gpu.size; ++from) {
    const Data& term = terms.emplace_back(values(from, shape.in.per_rank ? rank : 0));
    expected.insert(expected.end(), term.begin(), term.end());
  }
  if (shape.reduces) expected = reference::reduce(scenario.dtype, scenario.op, terms);
  const std::span result(&after[out], expected.size());
  EXPECT_EQ(reference::count_differences(scenario.dtype, result, expected), 0U) << scenario;
  std::ranges::copy(result, &memory[out]);
  EXPECT_TRUE(memory == after) << "it wrote outside its output: " << scenario;
}

void check_kernel(Algorithm algorithm, const GpuRank& own, size_t count) {
  const SymmetricBuffer array = own.comm.allocate_on_device(1 << 20, DType::u8);
  uint64_t seed = own.gpu.size;
  for (const DType dtype : {DType::boolean, DType::i32, DType::i64, DType::f8e4m3fn, DType::f8e5m2,
                            DType::f16, DType::bf16, DType::f32, DType::f64}) {
    for (const Op op : reference::all_ops()) {
      const auto strategy =
          algorithm == multimem ? cuda::Strategy::multimem : cuda::Strategy::one_shot;
      if (!cuda::is_supported(own.gpu.size, dtype, op, strategy)) continue;
      const uint64_t word = internal::scramble(++seed);
      // Each op runs as an all-reduce or a reduce-scatter, and each type also as an all-gather.
      // Two-shot and multimem run only all-reduce.
      const bool has_halves =
          algorithm != two_shot && algorithm != inlined_two_shot && algorithm != multimem;
      for (const size_t which : {word % 2, size_t{2}}) {
        if (which == 2 && (!has_halves || op != Op::sum)) continue;
        check_in(array, own,
                 {.collective = kCollectives.at(has_halves ? which : 0),
                  .count = dtype == DType::f32 && op == Op::sum ? count : 1 + ((word >> 8) % 70),
                  .dtype = dtype,
                  .op = op,
                  .in_place = (word >> 1) % 2 == 0,
                  .seed = seed,
                  .exact = algorithm == multimem && dtype > DType::u64});
        EXPECT_EQ(own.comm.last_algorithm(), algorithm);
      }
    }
  }
  // Freeing the array can wait for a peer's kernel, if the two ranks share a GPU.
  own.comm.barrier();
}

class GpuShipped : public testing::TestWithParam<std::tuple<int, int>> {};

INSTANTIATE_TEST_SUITE_P(, GpuShipped,
                         testing::Combine(testing::Values(UNISONO_ARCHITECTURES),
                                          testing::Values(2, 3, 8)),
                         [](const auto& setting) {
                           return "sm" + std::to_string(std::get<0>(setting.param)) + "_" +
                                  std::to_string(std::get<1>(setting.param));
                         });

TEST_P(GpuShipped, EveryKernelTypeAndOp) {
  const auto [architecture, ranks] = GetParam();
  if (!is_simulated() && architecture != std::array{UNISONO_ARCHITECTURES}[0])
    GTEST_SKIP() << "a real GPU runs only its own architecture's code, under the first name";
  setenv("SIMULATOR_ARCHITECTURE", std::to_string(architecture).c_str(), 1);
  for (const Algorithm algorithm :
       {inlined, inlined_two_shot, one_shot, two_shot, multimem, direct}) {
    if (algorithm == multimem && !has_switch_for(ranks)) continue;
    run_on_gpus(group_for(algorithm, ranks), [&](const GpuRank& own) {
      check_kernel(algorithm, own, 4000 / own.gpu.size / own.gpu.size);
    });
  }
  unsetenv("SIMULATOR_ARCHITECTURE");
}

// A short run of each kernel, for tests/scripts/mutants.sh and, on hardware, for compute-sanitizer.
class GpuEachKernel : public testing::TestWithParam<std::tuple<Placement, Algorithm>> {};

INSTANTIATE_TEST_SUITE_P(, GpuEachKernel,
                         testing::Combine(testing::Values(Placement::threads, Placement::processes),
                                          testing::Values(inlined, inlined_two_shot, one_shot,
                                                          two_shot, multimem, direct)),
                         [](const auto& setting) {
                           std::string name(to_string(std::get<1>(setting.param)));
                           std::erase(name, '-');
                           return name_of(std::get<0>(setting.param)) + "_" + name;
                         });

TEST_P(GpuEachKernel, Runs) {
  const auto [placement, algorithm] = GetParam();
  if (algorithm == multimem && !has_switch_for(2)) GTEST_SKIP() << "multimem needs a switch";
  run_on_gpus(group_for(algorithm, 2, placement), [wanted = algorithm](const GpuRank& own) {
    const SymmetricBuffer array = own.comm.allocate_on_device(1 << 20, DType::u8);
    for (const uint64_t seed : {0, 1})
      check_in(array, own, {.count = 1001, .in_place = seed == 1, .seed = seed, .exact = true});
    EXPECT_EQ(own.comm.last_algorithm(), wanted);
    own.comm.barrier();
  });
}

TEST(GpuHalves, RunAloneInEveryFormAndPlacement) {
  for (const Placement placement : {Placement::threads, Placement::mixed}) {
    GpuGroup group = group_for(automatic, 3, placement);
    group.options.max_channels = 1;
    run_on_gpus(group, [](const GpuRank& own) {
      // These counts take the packet kernel, one round of staging, and two rounds.
      for (const size_t count : {0, 67, 1500, 17'000}) {
        for (uint64_t form = count < 17'000 ? 0 : 6; form < 8; ++form) {
          own.check({kCollectives.at(1 + (form % 2)), count, DType::f32, Op::sum, (form & 2) != 0,
                     (form & 4) != 0, true, count + form});
        }
      }
    });
  }
}

TEST(GpuSymmetric, LargeCallsSkipTheStagingAndPeersCanBeRead) {
  run_on_gpus(group_for(automatic, 3, Placement::mixed), [](const GpuRank& own) {
    const SymmetricBuffer array = own.comm.allocate_on_device(1 << 20, DType::u8);
    for (const Collective collective : kCollectives) {
      check_in(array, own, {.collective = collective, .count = 100});
      EXPECT_EQ(own.comm.last_algorithm(), inlined);
      check_in(array, own, {.collective = collective, .count = 20'001});
      EXPECT_EQ(own.comm.last_algorithm(), direct);
    }
    own.comm.barrier();
    const auto address = [](Buffer buffer) { return reinterpret_cast<CUdeviceptr>(buffer.data()); };
    EXPECT_CUDA(cuMemsetD8Async(address(array), own.gpu.rank, 1, own.gpu.stream));
    own.gpu.synchronize();
    own.comm.barrier();
    const int next = (own.gpu.rank + 1) % 3;
    EXPECT_CUDA(
        cuMemcpyAsync(address(own.gpu.at(0, 0)), address(array.peer(next)), 1, own.gpu.stream));
    EXPECT_EQ(own.gpu.download(0, 1)[0], static_cast<std::byte>(next));
    own.comm.barrier();
  });
  run_group(Placement::threads, 2, [](Communicator& comm) {
    EXPECT_FAILS(comm.allocate_on_device<float>(1), Code::unsupported, {0, 1}, {"GPU backend"});
  });
}

TEST(GpuSymmetric, CallsThatDifferAreAMismatch) {
  using Odd = std::function<Future(const GpuRank&, const SymmetricBuffer&)>;
  const auto expect = [](const Odd& odd, const std::string& phrase) {
    run_on_gpus(group_for(automatic, 3), [&](const GpuRank& own) {
      const SymmetricBuffer array = own.comm.allocate_on_device(100'000, DType::f32);
      const auto call = [&] {
        return own.gpu.rank == 1 ? odd(own, array)
                                 : own.comm.all_reduce(array.slice(0, 19'000), own.executor());
      };
      EXPECT_FAILS(call().wait(), Code::mismatch, {1}, {phrase});
      own.gpu.synchronize();
    });
  };
  expect([](auto& own,
            auto& array) { return own.comm.all_reduce(array.slice(4, 19'000), own.executor()); },
         "symmetric places");
  expect([](auto& own,
            auto& /*array*/) { return own.comm.all_reduce(own.gpu.at(0, 19'000), own.executor()); },
         "rank 1 ran one-shot, ranks 0 and 2 ran direct");
  expect(
      [](auto& own, auto& array) {
        return own.comm.all_gather(array.slice(60'000, 19'000), array.slice(0, 57'000),
                                   own.executor());
      },
      "rank 1 called all_gather");
}

TEST(GpuSymmetric, ALateRankLeavesTheBuffersOfAFailedCallAlone) {
  const Gate refilled;
  const Gate ended;
  run_on_gpus(group_for(direct, 2, Placement::processes), [&](const GpuRank& own) {
    const SymmetricBuffer array = own.comm.allocate_on_device(100, DType::i32);
    const auto address = [](Buffer buffer) { return reinterpret_cast<CUdeviceptr>(buffer.data()); };
    if (own.gpu.rank == 1) {
      EXPECT_CUDA(cuMemsetD8Async(address(array), 1, 400, own.gpu.stream));
      const CUhostFn hold = [](void* gate) { static_cast<const Gate*>(gate)->await(); };
      EXPECT_CUDA(cuLaunchHostFunc(own.gpu.stream, hold, const_cast<Gate*>(&refilled)));
      const Future future = own.comm.all_reduce(array, own.executor());
      own.comm.barrier();
      ended.open();
      own.gpu.synchronize();
      EXPECT_THROW(future.wait(), Error);
      return ended.open();
    }
    own.comm.barrier();
    ended.await();
    EXPECT_FAILS(own.comm.all_reduce(array, own.executor().with_timeout(200ms)).wait(),
                 Code::timeout, {1});
    EXPECT_CUDA(cuMemsetD8Async(address(array), 7, 400, own.gpu.stream));
    own.gpu.synchronize();
    refilled.open();
    ended.await(2);
    EXPECT_CUDA(cuMemcpyAsync(address(own.gpu.at(0, 0)), address(array), 400, own.gpu.stream));
    EXPECT_TRUE(own.gpu.download(0, 400) == Data(400, std::byte{7}));
  });
}

TEST(GpuSymmetric, RanksThatShareAGpuShareItsMultiprocessors) {
  REQUIRE_SIMULATOR();
  setenv("SIMULATOR_MULTIPROCESSORS", "4", 1);
  GpuGroup group = group_for(automatic, 3);
  group.devices = 1;
  group.options.max_channels = cuda::max_blocks;
  run_on_gpus(group, [](const GpuRank& own) {
    check_in(own.comm.allocate_on_device(1 << 20, DType::u8), own, {.count = 30'000});
  });
  unsetenv("SIMULATOR_MULTIPROCESSORS");
}

TEST(GpuSymmetric, AReplayMayOutlastItsCommunicator) {
  REQUIRE_SIMULATOR();
  const Gate gone;
  run_on_gpus(group_for(automatic, 2, Placement::processes), [&](const GpuRank& own) {
    own.gpu.upload(Data(4, std::byte{1}), 0);
    const CUhostFn hold = [](void* gate) { static_cast<const Gate*>(gate)->await(2); };
    EXPECT_CUDA(cuLaunchHostFunc(own.gpu.stream, hold, const_cast<Gate*>(&gone)));
    Graph(own.gpu, [&] { own.all_reduce(1); }).replay();
    own.comm = {};
    gone.open();
    own.gpu.synchronize();
    EXPECT_CUDA(cuStreamQuery(own.gpu.stream));
  });
}

}  // namespace
}  // namespace unisono::test
