// RapidCheck's seed is fixed in tests/CMakeLists.txt. Set RC_PARAMS=seed=N to try others.
#include <deque>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "api/access.hpp"
#include "core/text.hpp"
#include "host/host_backend.hpp"
#include "shm/algo/slicing.hpp"
#include "support/group.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

template <class T>
T between(T least, T most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<T>(least, most + 1));
}

RC_GTEST_PROP(Property, QueuedCallsMatchTheReference, (const std::vector<uint64_t>& seeds)) {
  Options options = test_options();
  options.algorithm = static_cast<Algorithm>(between(0, 4));
  run_group(
      Placement::threads, between(1, 7),
      [&](Communicator& comm) {
        std::deque<Trial> trials;
        std::vector<Future> futures;
        for (const uint64_t seed : seeds) {
          trials.emplace_back(Scenario::random(seed, 8192), comm.rank(), comm.size());
          // Ranks need not agree on the executor.
          const bool blocks = (seed + comm.rank()) % 3 == 0;
          futures.push_back(trials.back().start(comm, blocks ? Executor() : async));
        }
        for (const Future& future : futures) future.wait();
        for (const Trial& trial : trials) trial.verify();
      },
      options);
  RC_ASSERT(!testing::Test::HasFailure());
}

// Each rank posts its sends and receives in an order of its own.
RC_GTEST_PROP(Property, TransfersInAnyOrderArrive, (const std::vector<uint64_t>& seeds)) {
  const int size = between(1, 4);
  run_group(Placement::threads, size, [&](Communicator& comm) {
    std::deque<reference::Data> sent;
    std::deque<reference::Data> wanted;
    std::deque<reference::Data> received;
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (size_t i = 0; i < seeds.size(); ++i) {
      const uint64_t word = internal::scramble(seeds[i]);
      const auto from = static_cast<int>(word % size);
      const auto to = static_cast<int>((word >> 8) % size);
      const auto tag = static_cast<int>((word >> 16) % 3);
      const auto message = [&] {
        return reference::random_values(DType::u8, (word >> 32) % (200'000 >> ((word >> 24) % 16)),
                                        i);
      };
      if (from == comm.rank())
        sends.push_back(Transfer::send(sent.emplace_back(message()), to, tag));
      if (to != comm.rank()) continue;
      receives.push_back(
          Transfer::recv(received.emplace_back(wanted.emplace_back(message()).size()), from, tag));
    }
    std::ranges::stable_sort(receives, std::greater(), &Transfer::tag);
    sends.insert(comm.rank() % 2 == 0 ? sends.begin() : sends.end(), receives.begin(),
                 receives.end());
    comm.group(sends);
    EXPECT_TRUE(received == wanted);
  });
  RC_ASSERT(!testing::Test::HasFailure());
}

RC_GTEST_PROP(Property, SlicesCoverTheirRangeOnce, ()) {
  const auto bytes = between<size_t>(0, 1 << 20);
  const int ranks = between(1, 1024);
  const internal::Slicing slices(7, bytes, ranks);
  size_t end = 7;
  for (int rank = 0; rank < ranks; ++rank) {
    RC_ASSERT(slices.offset(rank) == end);
    end += slices.length(rank);
  }
  RC_ASSERT(end == 7 + bytes);
}

RC_GTEST_PROP(Property, PrintedSizesReadBack, (uint32_t count)) {
  const uint64_t bytes = uint64_t{count} << between(0, 20);
  RC_ASSERT(internal::parse_size("size", internal::format_size(bytes)) == bytes);
}

TEST(Counters, PassEveryPowerOfTwoThatCouldWrap) {
  for (const int bits : {16, 31, 32}) {
    internal::SegmentSpec spec = internal::SegmentSpec::for_ranks(3);
    spec.first_sequence = (uint64_t{1} << bits) - 50;
    auto backends = internal::make_thread_group(spec, test_options());
    run_ranks(Placement::threads, 3, [&](int rank) {
      Communicator comm = internal::Access::communicator(std::move(backends[rank]), test_options());
      for (uint64_t seed = 0; seed < 100; ++seed) check(comm, Scenario::random(seed, 1 << 16));
    });
  }
}

}  // namespace
}  // namespace unisono::test
