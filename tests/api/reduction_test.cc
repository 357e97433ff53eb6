// Reductions of the user's own.
#include <array>
#include <numeric>

#include <unisono/unisono.h>

#include "support/hosts.hpp"

namespace unisono::test {
namespace {

// Neither commutes nor associates, so a result shows the whole tree.
template <size_t kWords>
struct Digest {
  static Digest of(int rank, size_t index) {
    Digest leaf;
    for (size_t word = 0; word < kWords; ++word)
      leaf.words.at(word) = (rank * 7919) + (index * 31) + word + 1;
    return leaf;
  }

  static Digest combine(const Digest& left, const Digest& right) {
    EXPECT_NE(left, Digest()) << "padding";
    Digest node;
    for (size_t word = 0; word < kWords; ++word)
      node.words.at(word) =
          (left.words.at(word) * 3) + (right.words.at((word + 1) % kWords) * 5) + 1;
    return node;
  }

  static Digest tree(int first, unsigned count, size_t index) {
    if (count == 1) return of(first, index);
    const unsigned left = std::bit_floor(count - 1);
    return combine(tree(first, left, index),
                   tree(first + static_cast<int>(left), count - left, index));
  }

  bool operator==(const Digest&) const = default;

  std::array<uint32_t, kWords> words{};
};

template <class T>
Buffer as_buffer(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

template <class T>
void check_every_reduction(Communicator& comm, size_t count) {
  SCOPED_TRACE(std::to_string(count) + " elements of " + std::to_string(sizeof(T)));
  const Reduction op = Reduction::of<T>("digest", &T::combine);
  const auto leaves = [&](size_t length) {
    std::vector<T> values(length);
    for (size_t i = 0; i < length; ++i) values[i] = T::of(comm.rank(), i);
    return values;
  };
  const auto expect_trees = [&](const std::vector<T>& values, size_t first) {
    for (size_t i = 0; i < values.size(); ++i)
      ASSERT_TRUE(values[i] == T::tree(0, comm.size(), first + i)) << "element " << i;
  };
  std::vector<T> in = leaves(count);
  std::vector<T> out(count);
  comm.all_reduce(as_buffer(in), as_buffer(out), op);
  expect_trees(out, 0);
  comm.all_reduce(as_buffer(in), op, async).wait();
  expect_trees(in, 0);
  in = leaves(count);
  comm.reduce(as_buffer(in), comm.size() - 1, op);
  if (comm.rank() == comm.size() - 1) expect_trees(in, 0);

  out.resize((count / comm.size()) + 1);
  in = leaves(out.size() * comm.size());
  comm.reduce_scatter(as_buffer(in), as_buffer(out), op);
  expect_trees(out, out.size() * comm.rank());

  // Rank r's block is r elements shorter.
  const size_t longest = out.size();
  std::vector<ConstBuffer> blocks;
  for (size_t rank = 0; std::cmp_less(rank, comm.size()); ++rank)
    blocks.emplace_back(as_buffer(in).slice(rank * longest * sizeof(T),
                                            (longest - std::min(rank, longest)) * sizeof(T)));
  out.resize(blocks[comm.rank()].bytes() / sizeof(T));
  comm.reduce_scatter(blocks, as_buffer(out), op);
  expect_trees(out, longest * comm.rank());
}

void check_every_size(Communicator& comm) {
  for (const size_t count : {0, 1, 2, 700, 70'001}) check_every_reduction<Digest<3>>(comm, count);
  for (const size_t count : {1, 2001}) check_every_reduction<Digest<127>>(comm, count);
}

UNISONO_IN_EVERY_PLACEMENT(OwnReduction);

TEST_P(OwnReduction, FollowsTheTreeAndCutsNoElement) {
  for (const int size : {2, 5}) run(size, check_every_size);
}

TEST(OwnReductionOf, OneRankAndOfALargeTeam) {
  run_group(Placement::threads, 1, check_every_size);
  run_group(Placement::threads, 19, [](Communicator& comm) {
    for (const size_t count : {1, 900, 3000}) check_every_reduction<Digest<3>>(comm, count);
  });
}

TEST(OwnReductionOf, HostsWithConsecutiveRanks) {
  REQUIRE_HOSTS();
  Hosts(3).run({0, 0, 1, 1, 2}, check_every_size);
  Hosts(2).run({0, 1}, check_every_size);
}

TEST_P(OwnReduction, KeepsANarrowFloatNarrow) {
  run(4, [](Communicator& comm) {
    const auto rounded = Reduction::of<bf16>("rounded", [](bf16 left, bf16 right) {
      return bf16(static_cast<float>(left) + static_cast<float>(right));
    });
    // 256 + 1 rounds to 256, and so does 256 + (1 + 0). Without rounding the sum is 258.
    for (const size_t count : {1, 100'000}) {
      std::vector values(count, bf16(std::array{256.F, 1.F, 1.F, 0.F}.at(comm.rank())));
      comm.all_reduce(values, rounded);
      EXPECT_EQ(static_cast<float>(values.back()), 256);
    }
  });
}

TEST_P(OwnReduction, IsComparedByNameAndSize) {
  run(3, [](Communicator& comm) {
    const auto never = [](auto&&...) { ADD_FAILURE() << "it ran on another op's data"; };
    const Reduction odd("odd", 4, never);
    const Reduction wide("sum", 8, never);
    const Reduction sum = Reduction::of<int>("sum", std::plus());
    std::vector<int> values(6, 1);
    const auto unless_last = [&](Op usual, Op last) { return comm.rank() == 2 ? last : usual; };
    EXPECT_FAILS(comm.all_reduce(values, unless_last(sum, odd)), Code::mismatch, {2},
                 {"rank 2 passed the reduction 'odd' of 4-byte elements, ranks 0 and 1 passed the "
                  "reduction 'sum'"});
    EXPECT_FAILS(comm.all_reduce(values, unless_last(sum, wide)), Code::mismatch, {2}, {"8-byte"});
    EXPECT_FAILS(comm.all_reduce(values, unless_last(sum, Op::sum)), Code::mismatch, {2},
                 {"rank 2 passed op sum"});
    EXPECT_FAILS(comm.all_reduce({values.data(), 3}, wide), Code::invalid_argument, {0, 1, 2},
                 {"12 bytes"});
    const Op destroyed = Reduction("gone", 4, never);
    EXPECT_FAILS(comm.all_reduce(values, unless_last(sum, destroyed)), Code::invalid_argument, {2},
                 {"destroyed"});
    comm.all_reduce(values, sum);
    EXPECT_EQ(values, std::vector<int>(6, 3));
  });
}

TEST_P(OwnReduction, ThatThrowsFailsTheCommunicatorAndNamesTheRank) {
  for (const size_t count : {1, 300'000}) {
    run(2, [&](Communicator& comm) {
      const auto op = Reduction::of<int>("picky", [&](int left, int right) {
        if (comm.rank() == 1) throw std::domain_error("no good");
        return left + right;
      });
      std::vector<int> values(count);
      EXPECT_FAILS((comm.all_reduce(values, op), comm.barrier()), Code::aborted, {1},
                   {"all_reduce #1: rank 1: its reduction 'picky' threw: no good"});
    });
  }
}

TEST(OwnReductionOf, AnAsyncCallOutlivesItsObject) {
  auto group = in_process(2, test_options());
  std::array<std::array<int, 1>, 2> values{{{7}, {3}}};
  const Future first =
      group[0].all_reduce(values[0], Reduction::of<int>("minus", std::minus()), async);
  group[1].all_reduce(values[1], Reduction::of<int>("minus", std::minus()));
  first.wait();
  EXPECT_EQ(std::pair(values[0][0], values[1][0]), std::pair(4, 4));
}

TEST(OwnReductionOf, BadArgumentsIsRefused) {
  const auto nothing = [](auto&&...) {};
  EXPECT_FAILS(Reduction(" ", 4, nothing), Code::invalid_argument, {}, {"needs a name"});
  EXPECT_FAILS(Reduction("x", 4, nullptr), Code::invalid_argument, {}, {"no function"});
  EXPECT_FAILS(Reduction("x", 0, nothing), Code::invalid_argument, {}, {"1 to 512"});
  EXPECT_FAILS(Reduction("x", 513, nothing), Code::invalid_argument, {}, {"513 bytes"});
}

TEST(TypedReduction, RefusesBuffersOfAnotherType) {
  const auto add = Reduction::of<float>("add", std::plus());
  std::vector<int> values(4);
  EXPECT_FAILS(in_process(1)[0].all_reduce(values, add), Code::invalid_argument, {0},
               {"is for f32"});
}

}  // namespace
}  // namespace unisono::test
