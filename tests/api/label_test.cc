// Labels, shapes and opaque types, which tell apart collectives that are otherwise alike.
#include <array>

#include "support/group.hpp"
#include "support/trial.hpp"

namespace unisono::test {
namespace {

UNISONO_IN_EVERY_PLACEMENT(Labels);

TEST_P(Labels, ThatDifferAreAMismatchInEveryCollective) {
  run(3, [](Communicator& comm) {
    for (const Collective collective : all_collectives()) {
      for (const size_t count : {0, 3, 30'000}) {
        const Trial trial({.collective = collective, .count = count}, comm.rank(), 3);
        EXPECT_FAILS(trial.start(comm, with_label(comm.rank() == 1 ? "accuracy" : "loss")),
                     Code::mismatch, {1},
                     {"rank 1 passed the label 'accuracy', ranks 0 and 2 passed the label 'loss'"});
        trial.verify_untouched();
        trial.start(comm, with_label("loss"));
        trial.verify();
      }
    }
  });
}

TEST_P(Labels, DifferFromNoLabelAndComeBeforeOtherDifferences) {
  run(3, [](Communicator& comm) {
    std::vector<int> values(comm.rank() + 1);
    EXPECT_FAILS(comm.all_reduce(values, with_label(comm.rank() == 2 ? "" : "x")), Code::mismatch,
                 {2}, {"rank 2 passed no label"});
    values.resize(comm.rank() == 0 ? 2 : 1);
    EXPECT_FAILS(comm.all_reduce(values, with_label("x")), Code::mismatch, {0}, {"2 elements"});
    std::vector<int> all(3);
    const std::array<Buffer, 3> blocks{Buffer(all.data(), comm.rank() == 1 ? 0 : 1),
                                       Buffer(&all[1], 1), Buffer(&all[2], 1)};
    EXPECT_FAILS(comm.all_gather({values.data(), 1}, blocks, with_label("x")), Code::mismatch, {1},
                 {"for block 0"});
    expect_usable(comm);
  });
}

TEST_P(Labels, ShapesMustAgreeUnlessFlat) {
  run(3, [](Communicator& comm) {
    for (const int64_t rows : {2, 20'000}) {
      std::vector<float> values(rows * 3, 1);
      const std::array<std::vector<int64_t>, 3> shapes{{{rows, 3}, {3 * rows, 1}, {3, rows}}};
      const Executor own = Executor().with_shape(shapes.at(comm.rank()));
      EXPECT_FAILS(comm.all_reduce(values, own), Code::mismatch, {2},
                   {"rank 2 passed the shape (3, "});
      EXPECT_FAILS(comm.broadcast(values, 1, own), Code::mismatch, {2});
      const std::array<int64_t, 3> padded{rows, 1, 3};
      comm.all_reduce(values, comm.rank() == 2 ? async.with_shape(padded) : own).wait();
      EXPECT_THAT(values, testing::Each(3));
    }
  });
}

TEST_P(Labels, OpaqueTypesAreCopiedAndComparedByName) {
  run(3, [](Communicator& comm) {
    int value = comm.rank();
    const Buffer own(&value, sizeof(value), opaque_dtype(comm.rank() == 1 ? "dates" : "times"));
    EXPECT_FAILS(comm.broadcast(own, 2), Code::mismatch, {1},
                 {"rank 1 passed dtype dates, ranks 0 and 2 passed dtype times"});
    EXPECT_FAILS(comm.all_reduce(own), Code::unsupported, {0, 1, 2});
    comm.broadcast({&value, sizeof(value), opaque_dtype("dates")}, 2);
    EXPECT_EQ(value, 2);
  });
}

TEST_P(Labels, AreCopiedByAnAsyncCall) {
  const Gate changed;
  run(2, [&](Communicator& comm) {
    if (comm.rank() == 1) changed.await();
    comm.barrier(async);
    std::string label = "step 1";
    const Future labelled = comm.barrier(async.with_label(label));
    label.back() += static_cast<char>(1 + comm.rank());
    changed.open();
    EXPECT_NO_THROW(labelled.wait());
  });
}

TEST(Label, StaysTextInAMessage) {
  run_group(Placement::threads, 2, [](Communicator& comm) {
    std::string long_label = "x";
    for (int i = 0; i < 1000; ++i) long_label += "é";
    EXPECT_FAILS(comm.barrier(with_label(long_label + std::to_string(comm.rank()))), Code::mismatch,
                 {1}, {"éé...'"});
    using namespace std::string_view_literals;
    EXPECT_FAILS(comm.barrier(with_label(comm.rank() == 0 ? "{} %s\n"sv : "a\0"sv)), Code::mismatch,
                 {1}, {R"('{} %s\x0a')", R"('a\x00')"});
  });
}

TEST(Label, IsRefusedOnASendOrReceive) {
  auto group = in_process(2, test_options());
  std::array value{1};
  EXPECT_FAILS(group[0].send(value, 1, with_label("x")), Code::invalid_argument, {0}, {"tags"});
  EXPECT_FAILS(group[1].recv(value, 0, async.with_label("x")).wait(), Code::invalid_argument, {1});
  EXPECT_TRUE(group[0].health());
}

}  // namespace
}  // namespace unisono::test
