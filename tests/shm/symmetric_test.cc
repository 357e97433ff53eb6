// Symmetric arrays: their life, one-sided calls, and collectives on them.
#include <filesystem>
#include <thread>

#include "core/errors.hpp"
#include "core/token.hpp"
#include "os/cpu.hpp"
#include "support/group.hpp"
#include "support/limit.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

using enum Code;
using testing::Each;

static_assert(std::ranges::contiguous_range<SymmetricArray<float>>);
static_assert(!std::is_constructible_v<Buffer, SymmetricArray<float>>);
static_assert(!std::is_convertible_v<SymmetricBuffer, Buffer> &&
              std::is_convertible_v<SymmetricBuffer&, Buffer>);

UNISONO_ON_ONE_HOST(Symmetric);

TEST_P(Symmetric, EveryRankReachesEveryCopy) {
  run(3, [](Communicator& comm) {
    auto array = comm.allocate<int>(5000);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(array.data()) % 4096, 0U);
    EXPECT_THAT(std::span(array), Each(0));
    std::ranges::fill(array, comm.rank());
    comm.barrier();
    for (int peer = 0; peer < 3; ++peer) {
      std::vector<int> got(100, -1);
      comm.get(got, array.slice(4900, 100), peer);
      EXPECT_THAT(got, Each(peer));
      EXPECT_THAT(array.peer(peer), Each(peer));
    }
    comm.barrier();
    const std::vector<int> mine(10, 100 + comm.rank());
    for (int peer = 0; peer < 3; ++peer) comm.put(array.slice(10 * comm.rank(), 10), mine, peer);
    comm.quiet();
    comm.barrier();
    for (int i = 0; i < 31; ++i) EXPECT_EQ(array[i], i < 30 ? 100 + (i / 10) : comm.rank());
  });
}

TEST_P(Symmetric, DataArrivesBeforeItsSignal) {
  run(3, [](Communicator& comm) {
    auto inbox = comm.allocate<uint64_t>(3000);
    auto signal = comm.allocate<uint64_t>(1);
    const int next = (comm.rank() + 1) % 3;
    for (uint64_t lap = 1; lap <= 200; ++lap) {
      const auto receive = [&] {
        EXPECT_EQ(comm.wait_signal(signal.data(), Compare::eq, lap, (comm.rank() + 2) % 3), lap);
        EXPECT_EQ(std::ranges::count(inbox, lap), 3000);
      };
      if (comm.rank() != 0) receive();
      if (lap % 50 == 0) std::this_thread::sleep_for(5ms);
      const std::vector<uint64_t> message(3000, lap);
      if (lap % 2 == 0) {
        comm.put_signal(inbox, message, signal.data(), lap, SignalOp::set, next);
      } else {
        comm.put(inbox, message, next);
        comm.fence();
        comm.put_signal({}, {}, signal.data(), 1, SignalOp::add, next);
      }
      if (comm.rank() == 0) receive();
      comm.barrier();  // ThreadSanitizer cannot follow the ring through another process
    }
  });
}

TEST_P(Symmetric, SignalsAddAtomicallyAndCompareEveryWay) {
  run(4, [](Communicator& comm) {
    auto signal = comm.allocate<uint64_t>(1);
    for (int i = 0; i < 1000; ++i) comm.put_signal({}, {}, signal.data(), 1, SignalOp::add, 0);
    if (comm.rank() != 0) return;
    EXPECT_EQ(comm.wait_signal(signal.data(), Compare::ge, 4000, any_source), 4000U);
  });
  using enum Compare;
  const std::vector<std::pair<Compare, std::string>> truths{{eq, "010"}, {ne, "101"}, {gt, "100"},
                                                            {ge, "110"}, {lt, "001"}, {le, "011"}};
  for (const auto& [compare, truth] : truths) {
    for (const uint64_t value : {4, 5, 6}) {
      Communicator comm = std::move(in_process(1)[0]);
      auto signal = comm.allocate<uint64_t>(1);
      signal[0] = 5;
      const auto error = internal::caught(
          [&] { comm.wait_signal(signal.data(), compare, value, 0, with_timeout(1ms)); });
      EXPECT_EQ(!error, truth[value - 4] == '1') << static_cast<int>(compare) << ' ' << value;
    }
  }
}

TEST_P(Symmetric, BadAccessIsAnErrorAndWritesNothing) {
  run(2, [](Communicator& comm) {
    auto array = comm.allocate<int>(1024);
    auto signal = comm.allocate<uint64_t>(2);
    Communicator other = comm.split(0);
    std::vector<int> plain(4, 9);
    uint64_t word = 0;
    const Buffer four = array.slice(0, 4);
    const std::vector me{comm.rank()};
    EXPECT_FAILS(comm.put({&array[1021], 4}, plain, 0), invalid_argument, me,
                 {"past the end", "4096 bytes"});
    EXPECT_FAILS(comm.get(plain, {array.end(), 4}, 0), invalid_argument, me, {"past the end"});
    EXPECT_FAILS(comm.put(plain, four, 0), invalid_argument, me, {"not in this rank's copy"});
    EXPECT_FAILS(comm.put(array.peer(1 - comm.rank()).first(4), plain, 0), invalid_argument, me);
    EXPECT_FAILS(other.put(four, plain, 0), invalid_argument, me, {"this communicator's"});
    EXPECT_FAILS(comm.put(array, plain, 0), invalid_argument, me,
                 {"1024 elements but the source has 4"});
    EXPECT_FAILS(comm.put(four, Buffer(plain.data(), 4, DType::f32), 0), invalid_argument, me,
                 {"mix"});
    EXPECT_FAILS(comm.put(four, plain, 2), invalid_argument, me, {"target is 2"});
    EXPECT_FAILS(comm.put_signal(four, plain, &word, 1, SignalOp::set, 0), invalid_argument, me,
                 {"signal"});
    EXPECT_FAILS(comm.put_signal(four, plain, nullptr, 1, SignalOp::set, 0), invalid_argument, me,
                 {"null"});
    EXPECT_FAILS(comm.wait_signal(signal.end(), Compare::eq, 0, 0), invalid_argument, me,
                 {"past the end"});
    EXPECT_FAILS(comm.wait_signal(signal.data(), Compare::eq, 0, 5), invalid_argument, me,
                 {"source is 5"});
    EXPECT_FAILS(array.peer(2), invalid_argument, {}, {"peer is 2"});
    EXPECT_FAILS(SymmetricBuffer().peer(0), invalid_argument, {});
    expect_usable(comm);
    EXPECT_THAT(std::span(array), Each(0));
  });
}

TEST_P(Symmetric, AllocationsMustAgreeAndFit) {
  run(3, [](Communicator& comm) {
    const bool odd = comm.rank() == 1;
    EXPECT_FAILS(comm.allocate<int>(odd ? 7 : 8), mismatch, {1},
                 {"allocate #1: rank 1 passed 7 elements"});
    EXPECT_FAILS(comm.allocate(8, odd ? DType::f32 : DType::i32), mismatch, {1}, {"dtype f32"});
    EXPECT_FAILS(odd ? comm.barrier().wait() : void(comm.allocate<int>(8)), mismatch, {1},
                 {"called allocate"});
    EXPECT_FAILS(comm.allocate<int>(odd ? SIZE_MAX : 8), invalid_argument, {1});
    EXPECT_FAILS(comm.allocate<char>(size_t{1} << 50), out_of_memory, {0}, {"this machine"});
    EXPECT_TRUE(comm.allocate<int>(0).empty());
    SymmetricBuffer untyped = comm.allocate(5000, DType::bf16);
    comm.all_reduce(untyped);
    EXPECT_EQ(comm.last_algorithm(), Algorithm::direct);
  });
}

TEST(SymmetricFailure, OfOneRanksAllocationReachesAll) {
  run_group(Placement::processes, 3, [](Communicator& comm) {
    {
      const Limit limit(RLIMIT_FSIZE, comm.rank() == 0 ? 1 << 20 : RLIM_INFINITY);
      EXPECT_FAILS(comm.allocate<int>(1 << 20), out_of_memory, {0});
    }
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // they cannot bear this limit
    {
      const Limit limit(RLIMIT_AS, comm.rank() == 2 ? mapped_bytes() + (8 << 20) : RLIM_INFINITY);
      EXPECT_FAILS(comm.allocate<int>(1 << 20), out_of_memory, {2}, {"cannot map"});
    }
#endif
    const SymmetricTrials symmetric(comm, 1 << 20);
    check(comm, {.count = 10'000, .in_place = true});
    EXPECT_EQ(comm.last_algorithm(), Algorithm::direct);
  });
}

TEST(SymmetricFailure, EndsAWaitForASignal) {
  for (const int source : {1, any_source}) {
    run_group(Placement::processes, 3, [&](Communicator& comm) {
      auto signal = comm.allocate<uint64_t>(1);
      if (comm.rank() == 1) die();
      EXPECT_FAILS(comm.wait_signal(signal.data(), Compare::eq, 1, source), peer_lost, {1},
                   {"wait_signal"});
      EXPECT_FAILS(comm.put(signal, signal, 0), peer_lost, {1});
      signal.peer(1)[0] = 7;  // still mapped
      EXPECT_EQ(signal.peer(1).size(), 1U);
    });
  }
  const Gate given_up;
  run_group(Placement::threads, 2, [&](Communicator& comm) {
    auto signal = comm.allocate<uint64_t>(1);
    if (comm.rank() == 1) given_up.await();
    EXPECT_FAILS(comm.wait_signal(signal.data(), Compare::eq, 1, 1, with_timeout(50ms)), timeout,
                 {1}, {"it holds 0"});
    given_up.open();
  });
}

// Rank 1 stands for one that wakes in the middle of a call.
TEST(SymmetricFailure, PutsAnArrayOutOfOtherProcessesReach) {
  const StartingLine line;
  run_group(Placement::processes, 2, [&](Communicator& comm) {
    auto array = comm.allocate<int>(100'000);
    array[99'999] = 7;
    line.await(2);
    if (comm.rank() == 0) comm.abort();
    line.await(2);
    if (comm.rank() == 1) std::ranges::fill(array.peer(0), -1);
    line.await(2);
    EXPECT_EQ(std::ranges::count(array, 0), 99'999);
    EXPECT_EQ(array[99'999], 7);
  });
}

TEST(SymmetricFailure, IsNotARankThatSignalsAndExits) {
  run_group(Placement::processes, 2, [](Communicator& comm) {
    auto array = comm.allocate<uint64_t>(2);
    if (comm.rank() == 1) {
      array[1] = 42;
      comm.put_signal({}, {}, array.data(), 1, SignalOp::set, 0);
      die();
    }
    eventually([&] { return !comm.health(); });
    comm.wait_signal(array.data(), Compare::eq, 1, 1);
    comm.get(array.slice(1, 1), array.slice(1, 1), 1);
    EXPECT_EQ(array[1], 42U);
  });
}

TEST(SymmetricFailure, InAZeroCopyCallIsNamed) {
  run_group(Placement::processes, 3, [](Communicator& comm) {
    auto array = comm.allocate<float>(1 << 20);
    const auto work = [&] {
      for (int call = 0;; ++call) {
        if (comm.rank() == 0 && call == 3) {
          comm.all_reduce(array, async);
          std::this_thread::sleep_for(300us);
          die();
        }
        comm.all_reduce(array);
      }
    };
    EXPECT_FAILS(work(), peer_lost, {0});
  });
}

TEST_P(Symmetric, CollectivesGoZeroCopyByThemselves) {
  run(3, [](Communicator& comm) {
    const SymmetricTrials symmetric(comm, 1 << 20);
    for (const Collective collective : all_collectives()) {
      if (collective == Collective::barrier) continue;
      const bool in_place = collective == Collective::all_reduce;
      check(comm, {.collective = collective, .count = 10'001, .in_place = in_place});
      EXPECT_EQ(comm.last_algorithm(), Algorithm::direct) << shape_of(collective).name;
    }
  });
}

TEST_P(Symmetric, AnAllReduceOutOfPlaceIsStagedUntilItOutgrowsTheCache) {
  run(2, [](Communicator& comm) {
    const size_t large = internal::caches().last_level_bytes / 2;
    const SymmetricTrials symmetric(comm, 3 * large);
    check(comm, {.count = 10'001});
    EXPECT_EQ(comm.last_algorithm(), Algorithm::two_shot);
    check(comm, {.count = large / sizeof(float)});
    EXPECT_EQ(comm.last_algorithm(), Algorithm::direct);
  });
}

TEST_P(Symmetric, CollectivesStayRightWhenOnlySomeBuffersAre) {
  run(3, [](Communicator& comm) {
    SymmetricTrials symmetric(comm, 4 << 20);
    for (uint64_t seed = 0; seed < 600 && !HasFailure(); ++seed) {
      symmetric.enabled = internal::scramble((seed * 3) + comm.rank()) % 4 != 0;
      check(comm, Scenario::random(seed, 400'000));
    }
    auto in = comm.allocate<int>(10'000);
    std::ranges::fill(in, 1);
    std::vector<int> out(10'000);
    comm.all_reduce(in, out);
    EXPECT_THAT(out, Each(3));
  });
}

TEST_P(Symmetric, RanksMayPassArraysThatOthersHaveDropped) {
  run(3, [](Communicator& comm) {
    SymmetricArray<int> kept;
    for (int owner = 0; owner < 3; ++owner) {
      auto array = comm.allocate<int>(10'000);
      if (owner == comm.rank()) kept = std::move(array);
    }
    comm.allocate<int>(1);
    std::ranges::fill(kept, comm.rank());
    comm.all_reduce(kept);
    EXPECT_EQ(comm.last_algorithm(), Algorithm::direct);
    comm = {};
    EXPECT_THAT(std::span(kept), Each(3));
  });
}

TEST(SymmetricMemory, DoesNotGrowInALoop) {
  for (const Placement placement : {Placement::threads, Placement::processes}) {
    run_group(placement, 2, [](Communicator& comm) {
      constexpr size_t kBytes = 1 << 20;
      const auto descriptors = [] {
        return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
      };
      const auto cycle = [&] {
        auto array = comm.allocate<char>(kBytes);
        comm.all_reduce(array);
      };
      for (int i = 0; i < 5; ++i) cycle();
      const size_t mapped = mapped_bytes();
      const auto open = descriptors();
      for (int i = 0; i < 200; ++i) cycle();
      EXPECT_LT(mapped_bytes(), mapped + (40 * kBytes));  // a leak would add 400 MiB
      EXPECT_LE(descriptors(), open + 2);
    });
  }
}

TEST(SymmetricMemory, IsNotReleasedByAForkedChild) {
  run_group(Placement::processes, 2, [](Communicator& comm) {
    auto array = comm.allocate<int>(10'000);
    Child([&] { array = {}; }).join();
    comm.allocate<int>(1);
    comm.all_reduce(array);
    EXPECT_EQ(comm.last_algorithm(), Algorithm::direct);
  });
}

}  // namespace
}  // namespace unisono::test
