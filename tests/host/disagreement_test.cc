// Bad arguments and ranks that disagree. Each leaves outputs untouched and the group usable.
#include <array>

#include "support/group.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

using enum Code;

UNISONO_IN_EVERY_PLACEMENT(Disagreement);

TEST_P(Disagreement, OnTheCount) {
  run(4, [](Communicator& comm) {
    std::vector<float> values(comm.rank() == 2 ? 409'598 : 409'600, 1);
    EXPECT_FAILS(comm.all_reduce(values), mismatch, {2},
                 {"all_reduce #1: rank 2 passed 409598 elements, ranks 0, 1 and 3 passed 409600"});
    EXPECT_TRUE(values == std::vector<float>(values.size(), 1));
    values.resize(comm.rank() == 0 ? 0 : 1);
    EXPECT_FAILS(comm.all_reduce(values), mismatch, {0}, {"0 elements", "1 element"});
    expect_usable(comm);
  });
}

TEST_P(Disagreement, InEveryCollective) {
  run(3, [](Communicator& comm) {
    for (const Collective collective : all_collectives()) {
      if (collective == Collective::barrier) continue;
      for (const size_t count : {1, 300, 100'000}) {
        for (const bool on_dtype : {false, true}) {
          Scenario scenario{.collective = collective, .count = count};
          if (comm.rank() == 1 && on_dtype) scenario.dtype = DType::i32;
          if (comm.rank() == 1 && !on_dtype) scenario.count = count == 1 ? 5000 : count + 1;
          const Trial trial(scenario, comm.rank(), comm.size());
          EXPECT_FAILS(trial.start(comm), mismatch, {1}, {on_dtype ? "dtype i32" : "elements"});
          trial.verify_untouched();
        }
      }
      expect_usable(comm);
    }
  });
}

// In each rejected call, rank 1 does not use the pair buffers, while the other ranks have already
// filled theirs. The next call must still work.
TEST_P(Disagreement, LeavesThePairBuffersInStep) {
  for (const int size : {2, 3}) {
    run(size, [](Communicator& comm) {
      uint64_t seed = 0;
      for (const Collective collective :
           {Collective::scatter, Collective::broadcast, Collective::all_to_all}) {
        for (const size_t count : {100, 5'000, 5'000, 5'000, 150'001}) {
          const Trial trial({.collective = collective, .count = comm.rank() == 1 ? 1 : count},
                            comm.rank(), comm.size());
          EXPECT_FAILS(trial.start(comm), mismatch, {1});
          check(comm, {.collective = collective, .count = count, .seed = ++seed});
        }
      }
    });
  }
}

TEST_P(Disagreement, OnOpRootOrCollective) {
  run(3, [](Communicator& comm) {
    std::array<float, 3> values{};
    const bool odd = comm.rank() == 0;
    EXPECT_FAILS(comm.all_reduce(values, odd ? Op::max : Op::sum), mismatch, {0},
                 {"op max", "op sum"});
    EXPECT_FAILS(comm.broadcast(values, odd ? 1 : 2), mismatch, {0}, {"root 1", "root 2"});
    EXPECT_FAILS(odd ? comm.barrier() : comm.all_reduce(values), mismatch, {0},
                 {"rank 0 called barrier, ranks 1 and 2 called all_reduce"});
    EXPECT_FAILS(odd ? (comm.split(0), Future()) : comm.barrier(), mismatch, {0}, {"called split"});
    expect_usable(comm);
  });
}

TEST_P(Disagreement, ATieGoesToRankZero) {
  run(4, [](Communicator& comm) {
    std::vector<int> values(comm.rank() % 2 == 0 ? 9 : 2);
    EXPECT_FAILS(comm.all_reduce(values), mismatch, {1, 3});
  });
}

TEST_P(Disagreement, OnUnevenBlocks) {
  run(3, [](Communicator& comm) {
    std::array<std::vector<int>, 3> in{std::vector<int>(1), std::vector<int>(2),
                                       std::vector<int>(3)};
    auto out = in;
    if (comm.rank() == 2) out[1].resize(5);
    EXPECT_FAILS(comm.all_gather(in.at(comm.rank()), out), mismatch, {2},
                 {"block 1, rank 2 passed 5 elements"});
    EXPECT_FAILS(comm.reduce_scatter(out, in.at(comm.rank())), mismatch, {2}, {"block 1"});

    out.fill(std::vector<int>(comm.rank() + 1));
    if (comm.rank() == 2) out[0].resize(7);
    EXPECT_FAILS(comm.all_to_all(in, out), mismatch, {0, 2},
                 {"rank 0 sends 3 elements to rank 2, which expects 7"});
    expect_usable(comm);
  });
}

TEST_P(Disagreement, OnWhoSendsToWhom) {
  run(3, [](Communicator& comm) {
    const std::array in{comm.rank()};
    std::array out{-1};
    const std::vector<int> targets = comm.rank() == 0 ? std::vector{1} : std::vector<int>();
    EXPECT_FAILS(comm.permute(in, out, std::nullopt, targets), mismatch, {0, 1},
                 {"rank 0 lists rank 1 as a target"});
    EXPECT_FAILS(comm.permute(in, out, comm.rank() == 0 ? std::nullopt : std::optional(0), targets),
                 mismatch, {0, 2}, {"rank 2 has rank 0 as its source"});
    EXPECT_EQ(out[0], -1);
    expect_usable(comm);
  });
}

TEST_P(Disagreement, OneRanksBadArgumentReachesAll) {
  run(3, [](Communicator& comm) {
    std::vector<float> a(12);
    std::vector<float> b(12);
    std::vector<int> ints(12);
    const Buffer whole = a;
    const auto expect = [&](const std::function<void()>& bad, Code code,
                            const std::string& phrase) {
      EXPECT_FAILS(comm.rank() == 1 ? bad() : comm.all_reduce(a).wait(), code, {1},
                   {"rank 1: ", phrase});
      expect_usable(comm);
    };
    expect([&] { comm.all_reduce(Buffer(nullptr, 12, DType::f32)); }, invalid_argument, "null");
    expect([&] { comm.all_reduce(Buffer(a.data(), 12, static_cast<DType>(99))); }, invalid_argument,
           "dtype 99");
    expect([&] { comm.all_reduce(Buffer(a.data(), SIZE_MAX, DType::f32)); }, invalid_argument,
           "more than memory");
    expect([&] { comm.all_reduce(a, static_cast<Op>(42)); }, invalid_argument, "op 42");
    expect([&] { comm.all_reduce(a, ints); }, invalid_argument, "mix f32 and i32");
    expect([&] { comm.all_reduce(whole.slice(0, 5), b); }, invalid_argument, "5 elements");
    expect([&] { comm.all_reduce(whole.slice(0, 6), whole.slice(5, 6)); }, invalid_argument,
           "overlaps");
    expect([&] { comm.all_gather(whole.slice(0, 4), a); }, invalid_argument, "overlaps");
    expect([&] { comm.all_gather(b, {a, a, b}); }, invalid_argument, "overlaps");
    expect([&] { comm.all_gather(b, {a, b}); }, invalid_argument, "2 buffers for 3 ranks");
    expect([&] { comm.all_to_all(whole.slice(0, 4), b); }, invalid_argument, "do not divide");
    expect([&] { comm.broadcast(a, 3); }, invalid_argument, "root is 3");
    expect([&] { comm.permute(a, b, 0, {2, 2}); }, invalid_argument, "twice");
    expect([&] { comm.permute(a, b, -4, {}); }, invalid_argument, "source is -4");
    expect([&] { comm.barrier(with_timeout(0ms)); }, invalid_argument, "time-out");
    expect([&] { comm.split(-7); }, invalid_argument, "color is -7");
    expect([&] { comm.broadcast(a, -1, async).wait(); }, invalid_argument, "root is -1");
    expect([&] { comm.all_reduce(a, Op::bit_or); }, unsupported, "bit_or has no meaning on f32");
    expect([&] { comm.all_reduce(ints, Op::avg); }, unsupported, "avg has no meaning on i32");
    expect([&] { comm.all_reduce(Buffer(a.data(), 6, DType::c64), Op::min); }, unsupported, "min");
  });
}

TEST_P(Disagreement, AWrappersOwnRefusalReachesAll) {
  run(3, [](Communicator& comm) {
    const Trial trial({.count = 3000}, comm.rank(), 3);
    const Error cause(Code::unsupported, "the tensor is ragged");
    EXPECT_FAILS(comm.rank() == 1 ? comm.refuse(cause, async).wait() : trial.start(comm).wait(),
                 Code::unsupported, {1}, {"rank 1: the tensor is ragged"});
    trial.verify_untouched();
    expect_usable(comm);
  });
}

TEST_P(Disagreement, AllWhoRefuseAreNamed) {
  run(3, [](Communicator& comm) {
    std::array<int, 1> value{};
    EXPECT_FAILS(comm.broadcast(value, comm.rank() == 1 ? 0 : 9), invalid_argument, {0, 2});
  });
}

TEST(Buffers, SliceChecksItsBounds) {
  std::array<double, 4> values{};
  const Buffer buffer = values;
  EXPECT_EQ(buffer.slice(1, 3).data(), &values[1]);
  EXPECT_EQ(buffer.slice(4, 0).bytes(), 0U);
  EXPECT_FAILS(buffer.slice(2, 3), invalid_argument, {});
  EXPECT_FAILS(buffer.slice(1, SIZE_MAX), invalid_argument, {});
  static_assert(!std::is_constructible_v<Buffer, std::vector<float>>);
  static_assert(!std::is_constructible_v<Buffer, const std::vector<float>&>);
  static_assert(!std::is_constructible_v<BufferList, std::vector<std::vector<float>>>);
  static_assert(std::is_constructible_v<BufferList, std::vector<std::span<float>>>);
  static_assert(std::is_convertible_v<std::span<const float>, ConstBuffer>);
}

TEST(Handles, AnEmptyOneThrows) {
  Communicator comm;
  EXPECT_FALSE(comm);
  EXPECT_FAILS(comm.barrier(), invalid_argument, {}, {"empty"});
}

}  // namespace
}  // namespace unisono::test
