// A call that repeats an earlier call's shape skips the checks, but must give the same outcome.
#include <numeric>

#include "support/group.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

UNISONO_IN_EVERY_PLACEMENT(Repeats);

TEST_P(Repeats, ShapesThatReplaceEachOtherKeepTheirResults) {
  run(5, [](Communicator& comm) {
    for (uint64_t seed = 0; seed < 2; ++seed) {
      for (const DType dtype : {DType::u8, DType::bf16, DType::f32}) {
        for (size_t count = 0; count * size_of(dtype) <= 36; ++count) {
          for (const Op op : {Op::sum, Op::max, Op::sum})
            check(comm, {.count = count, .dtype = dtype, .op = op, .seed = seed});
        }
      }
      check(comm, {.count = 2, .op = Op::avg, .in_place = true, .seed = seed});
    }
  });
}

// A call with a shape has no plan.
TEST_P(Repeats, EveryCollectiveGoesWithAPeerThatHasNoPlan) {
  run(3, [](Communicator& comm) {
    constexpr std::array<int64_t, 2> kShape{2, 2};
    for (const Collective collective : all_collectives()) {
      for (size_t step = 0; step < 48; ++step) {
        const Trial trial({.collective = collective,
                           .count = 1 + (step / 4),
                           .dtype = DType::u8,
                           .in_place = step % 4 >= 2,
                           .seed = step},
                          comm.rank(), comm.size());
        trial.start(comm, comm.rank() == 1 ? Executor().with_shape(kShape) : Executor());
        trial.verify();
      }
    }
  });
}

TEST_P(Repeats, OtherBuffersAreUsedAndChecked) {
  run(2, [](Communicator& comm) {
    std::array<int, 8> values{};
    const auto sum = [&](const int* in, int* out) {
      std::iota(values.begin(), values.end(), 0);
      comm.all_reduce({in, 2}, {out, 2});
    };
    sum(&values[0], &values[2]);
    EXPECT_THAT(values, testing::ElementsAre(0, 1, 0, 2, 4, 5, 6, 7));
    sum(&values[6], &values[4]);
    EXPECT_THAT(values, testing::ElementsAre(0, 1, 2, 3, 12, 14, 6, 7));
    const bool errs = comm.rank() == 1;
    for (int* bad : {&values[1], &values[3], static_cast<int*>(nullptr)})
      EXPECT_FAILS(sum(&values[2], errs ? bad : &values[4]), Code::invalid_argument, {1});
    EXPECT_FAILS(sum(errs ? nullptr : &values[2], &values[4]), Code::invalid_argument, {1});
    expect_usable(comm);
  });
}

TEST_P(Repeats, AMismatchIsStillSeen) {
  run(3, [](Communicator& comm) {
    float value = 1;
    for (int turn = 0; turn < 3; ++turn) {
      comm.all_reduce({&value, 1}, Op::max);
      comm.all_reduce({&value, 1}, Op::min);
      EXPECT_FAILS(comm.all_reduce({&value, 1}, comm.rank() == 2 ? Op::max : Op::min),
                   Code::mismatch, {2});
    }
  });
}

}  // namespace
}  // namespace unisono::test
