// One suite for every placement, algorithm and number of ranks, against the scalar reference.
#include "support/conformance.hpp"

#include <array>
#include <cmath>
#include <thread>

#include "core/token.hpp"
#include "os/cpu.hpp"
#include "shm/segment.hpp"
#include "support/group.hpp"

namespace unisono::test {
namespace {

using namespace conformance;

struct Setting {
  Placement placement;
  Algorithm algorithm;
  int ranks;
};

void PrintTo(const Setting& setting, std::ostream* out) {
  std::string algorithm(to_string(setting.algorithm));
  std::erase(algorithm, '-');
  *out << name_of(setting.placement) << '_' << algorithm << '_' << setting.ranks;
}

// `automatic` runs inline wherever that is possible. Among processes, `direct` gets symmetric
// memory.
//
// The usual run covers all pairs of values of placement, algorithm and number of ranks. The long
// run has the remaining combinations.
std::vector<Setting> settings_of(bool long_run) {
  using enum Algorithm;
  std::vector<Setting> settings;
  int parity = 0;
  for (const int ranks : {1, 2, 3, 4, 5, 8, 13}) {
    for (const Algorithm algorithm : {automatic, one_shot, two_shot, direct}) {
      const bool threads = (++parity % 2 == 0) == long_run;
      settings.push_back({threads ? Placement::threads : Placement::processes, algorithm, ranks});
    }
    ++parity;
  }
  using Mixed = std::vector<std::pair<Algorithm, int>>;
  const Mixed usual{{direct, 3}, {automatic, 4}, {one_shot, 5}, {two_shot, 8}, {direct, 13}};
  for (const auto& [algorithm, ranks] : long_run ? Mixed{{direct, 5}, {automatic, 8}} : usual)
    settings.push_back({Placement::mixed, algorithm, ranks});
  return settings;
}

class Conformance : public testing::TestWithParam<Setting> {
 protected:
  static void run(const std::function<void(Communicator&)>& body) {
    Options options = test_options();
    options.algorithm = GetParam().algorithm;
    run_group(
        GetParam().placement, GetParam().ranks,
        [&](Communicator& comm) {
          std::optional<SymmetricTrials> symmetric;
          if (options.algorithm == Algorithm::direct &&
              GetParam().placement != Placement::threads) {
            symmetric.emplace(comm, 3 * (comm.size() + 1) *
                                        internal::SegmentSpec::for_ranks(comm.size()).stage_bytes);
          }
          body(comm);
        },
        options);
  }
};

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(settings_of(false)),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Long, Conformance, testing::ValuesIn(settings_of(true)),
                         testing::PrintToStringParamName());

TEST_P(Conformance, RunsTheAlgorithmAskedFor) {
  run([](Communicator& comm) {
    const Algorithm asked = GetParam().algorithm;
    check(comm, {.count = 8});
    EXPECT_EQ(comm.last_algorithm(), asked == Algorithm::automatic ? Algorithm::inlined : asked);
    if (asked == Algorithm::automatic) return;
    const size_t stage_bytes = internal::SegmentSpec::for_ranks(comm.size()).stage_bytes;
    check(comm, {.count = (2 * stage_bytes / sizeof(float)) + 3, .in_place = true});
    EXPECT_EQ(comm.last_algorithm(), asked);
  });
}

TEST_P(Conformance, SmallCalls) {
  run([](Communicator& comm) {
    small_calls(on_host(comm));
    all_forms(on_host(comm, async), 33);
  });
}

TEST_P(Conformance, CallsOfSeveralChunks) {
  run([](Communicator& comm) {
    several_chunks(on_host(comm), internal::SegmentSpec::for_ranks(comm.size()).stage_bytes,
                   comm.size());
  });
}

TEST_P(Conformance, EveryDTypeAndOp) {
  run([](Communicator& comm) { every_dtype_and_op(on_host(comm)); });
}

TEST_P(Conformance, OddCountsAndOffsets) {
  run([](Communicator& comm) { odd_counts_and_offsets(on_host(comm)); });
}

TEST_P(Conformance, NanOnAnyRankReachesAll) {
  run([](Communicator& comm) {
    for (int poisoned = 0; poisoned < comm.size(); ++poisoned) {
      for (const Op op : {Op::min, Op::max}) {
        std::vector<float> values(67, static_cast<float>(comm.rank()));
        if (comm.rank() == poisoned) values[3] = values[66] = std::nanf("");
        comm.all_reduce(values, op);
        EXPECT_TRUE(std::isnan(values[3]) && std::isnan(values[66]));
        EXPECT_EQ(values[4], op == Op::min ? 0 : comm.size() - 1);
      }
    }
  });
}

TEST(Quirks, AnotherProcessorsPathsGiveTheSameResults) {
  const internal::Quirks own = internal::quirks;
  internal::quirks = {.slow_to_regain_lines = !own.slow_to_regain_lines,
                      .slow_to_stream_copies = !own.slow_to_stream_copies};
  Options options = test_options();
  options.algorithm = Algorithm::one_shot;
  for (const int ranks : {2, 3}) {
    const auto body = [ranks](Communicator& comm) {
      several_chunks(on_host(comm), internal::SegmentSpec::for_ranks(ranks).stage_bytes, ranks);
      const size_t past_the_cache = internal::caches().last_level_bytes / 4 / sizeof(float);
      check(comm, {.collective = Collective::all_gather, .count = (past_the_cache / ranks) + 5});
    };
    run_group(Placement::threads, ranks, body, options);
  }
  internal::quirks = own;
}

UNISONO_IN_EVERY_PLACEMENT(Results);

TEST_P(Results, NarrowFloatsAccumulateWidely) {
  run(3, [](Communicator& comm) {
    for (int large = 0; large < 3; ++large) {
      std::vector brain(5000, bf16(comm.rank() == large ? 256 : 1));
      std::vector half(1, f16(comm.rank() == large ? 2048 : 1));
      comm.all_reduce(brain);
      comm.all_reduce(half);
      EXPECT_THAT(brain, testing::Each(258.0F));
      EXPECT_EQ(half[0], 2050.0F);
    }
  });
}

TEST_P(Results, SizeDoesNotChangeTheBits) {
  run(3, [](Communicator& comm) {
    for (size_t count = 1; count <= 1 << 20; count *= 4) {
      std::vector values(count, std::array{1e8F, 1.0F, -1e8F}.at(comm.rank()));
      comm.all_reduce(values);
      EXPECT_TRUE(values == std::vector(count, 0.0F)) << count;
    }
  });
}

TEST_P(Results, OutputsPastTheCacheAreRight) {
  run(3, [](Communicator& comm) {
    const size_t count = internal::caches().last_level_bytes / 2 / sizeof(float);
    check(comm, {.count = count + 5});
    check(comm, {.collective = Collective::all_gather, .count = (count / 3) + 5});
  });
}

TEST_P(Results, AnIdleRankMayPassNothingAtAll) {
  run(3, [](Communicator& comm) {
    std::vector<int> in(1000, comm.rank());
    std::vector<int> out(1000, -1);
    std::array<Buffer, 3> sent;
    std::array<Buffer, 3> received;
    if (comm.rank() < 2) {
      sent.at(1 - comm.rank()) = in;
      received.at(1 - comm.rank()) = out;
    }
    comm.all_to_all(sent, received);
    EXPECT_THAT(out, testing::Each(comm.rank() < 2 ? 1 - comm.rank() : -1));
    comm.all_reduce(Buffer(nullptr, 0, DType::f32));
    comm.reduce_scatter(Buffer(), Buffer(), Op::avg);
    expect_usable(comm);
  });
}

TEST_P(Results, ListsMayBeBraces) {
  run(2, [](Communicator& comm) {
    std::vector<int> first(1, -1);
    std::vector<int> second(2, -1);
    const std::vector<int> mine(comm.rank() + 1, comm.rank());
    comm.all_gather(mine, {first, second});
    EXPECT_THAT(first, testing::ElementsAre(0));
    EXPECT_THAT(second, testing::ElementsAre(1, 1));
    std::vector<int> sum(comm.rank() + 1);
    comm.reduce_scatter({first, second}, sum);
    EXPECT_THAT(sum, testing::Each(2 * comm.rank()));
  });
}

UNISONO_ON_ONE_HOST(Choice);

TEST_P(Choice, RanksMayPreferDifferentAlgorithms) {
  const CliqueId id = CliqueId::create();
  run_ranks(GetParam(), 5, [&](int rank) {
    Options options = test_options();
    options.algorithm = static_cast<Algorithm>(rank);
    Communicator comm = connect(id, rank, 5, options);
    for (const size_t count : {1, 100'000}) all_forms(on_host(comm), count);
  });
}

// An idle rank cannot know the others' sizes, so it expects what the last call with lists had.
TEST(UnevenCalls, AnIdleRankFollowsTheLastOne) {
  run_group(Placement::threads, 3, [](Communicator& comm) {
    const auto exchange = [&](size_t count) {
      const std::vector<int> in(comm.rank() == 2 ? count : 0, 7);
      std::vector<int> out(comm.rank() == 1 ? count : 0);
      comm.all_to_all({Buffer(), in, Buffer()}, {Buffer(), Buffer(), out});
      EXPECT_THAT(out, testing::Each(7));
      return comm.last_algorithm();
    };
    EXPECT_EQ(exchange(1), Algorithm::one_shot);
    EXPECT_EQ(exchange(50'000), Algorithm::direct);
    check(comm, {.collective = Collective::all_to_all, .count = 1});
    EXPECT_EQ(exchange(1), Algorithm::direct);
    EXPECT_EQ(exchange(1), Algorithm::inlined);
  });
}

TEST_P(Results, NobodyLeavesABarrierBeforeAllEnter) {
  const Shared<std::atomic<int>> entered;
  run(4, [&](Communicator& comm) {
    for (int round = 1; round <= 200; ++round) {
      ++*entered;
      comm.barrier();
      ASSERT_GE(*entered, 4 * round);
    }
  });
}

// Calls of all shapes reuse the same two staging buffers, with no barrier between calls.
TEST_P(Results, TenThousandRandomCalls) {
  run(3, [](Communicator& comm) {
    for (uint64_t seed = 0; seed < 10'000 && !HasFailure(); ++seed) {
      const uint64_t whim = internal::scramble((seed * 3) + comm.rank());
      if (whim % 100 == 0) std::this_thread::sleep_for(std::chrono::microseconds(whim % 1500));
      check(comm, Scenario::random(seed, seed % 100 == 0 ? 1 << 20 : 4096));
    }
  });
}

TEST(Scale, TwoHundredThreads) {
  run_group(Placement::threads, 200, [](Communicator& comm) {
    for (const Collective collective : all_collectives())
      check(comm, {.collective = collective, .count = 3});
    check(comm, {.count = 20'000, .dtype = DType::bf16});
    const int previous = (comm.rank() + 199) % 200;
    const std::vector<int> sent(1000, comm.rank());
    std::vector<int> received(1000);
    comm.group({Transfer::send(sent, (comm.rank() + 1) % 200), Transfer::recv(received, previous)});
    EXPECT_THAT(received, testing::Each(previous));
  });
}

TEST(Scale, StagingStaysWithinItsLimit) {
  for (const int ranks : {1, 2, 13, 64, 200, 1024}) {
    const internal::Segment segment(internal::SegmentSpec::for_ranks(ranks),
                                    internal::Sharing::threads, {});
    EXPECT_LE(segment.bytes_per_rank(), 4U << 20) << ranks;
  }
}

#if !defined(__SANITIZE_THREAD__)  // TSan's shadow memory for 2 GiB would not fit
TEST(Scale, CountsPastTwoToThe31) {
  constexpr size_t kCount = (size_t{1} << 31) + 77;
  for (const Placement placement : {Placement::threads, Placement::processes}) {
    run_group(placement, 2, [&](Communicator& comm) {
      // Pages that are only read take no memory.
      const internal::Mapping memory({}, kCount);
      const std::span bytes(reinterpret_cast<uint8_t*>(memory.data()), kCount);
      bytes.front() = bytes.back() = 3 + comm.rank();
      comm.reduce(bytes, 0);
      if (comm.rank() != 0) return;
      EXPECT_THAT((std::array{bytes[0], bytes[1], bytes[kCount - 2], bytes[kCount - 1]}),
                  testing::ElementsAre(7, 0, 0, 7));
    });
  }
}
#endif

}  // namespace
}  // namespace unisono::test
