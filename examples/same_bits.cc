// A bf16 matrix product that has the same bits on 1, 2, 4 and 8 tensor-parallel ranks.
//
// The inner dimension is cut into 8 blocks, however many ranks there are. The blocks' products are
// added in one pairwise tree, and rounded to bf16 at every node. A rank computes the subtree of its
// own blocks, and a Reduction continues the same tree between ranks. Op::sum would not do: it keeps
// f32 between the ranks, so where the rounding stops would depend on their number.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#include <unisono/unisono.hpp>

namespace {

using unisono::bf16;
using Matrix = std::vector<bf16>;

constexpr int kRows = 16;
constexpr int kColumns = 64;
constexpr int kBlocks = 8;
constexpr int kBlockDepth = 32;

float input(int row, int k) { return bf16(std::sin(static_cast<float>((row * 131) + k))); }
float weight(int k, int column) { return bf16(std::cos(static_cast<float>((k * 67) + column))); }

bf16 add(bf16 left, bf16 right) {
  return bf16(static_cast<float>(left) + static_cast<float>(right));
}

// One element of the product, over `count` blocks from `first`.
bf16 subtree(int row, int column, int first, int count) {
  if (count > 1) {
    const int half = count / 2;
    return add(subtree(row, column, first, half), subtree(row, column, first + half, half));
  }
  float sum = 0;
  for (int k = first * kBlockDepth; k < (first + 1) * kBlockDepth; ++k)
    sum += input(row, k) * weight(k, column);
  return bf16(sum);
}

Matrix product_on(int ranks, unisono::Op op) {
  std::vector<Matrix> results(ranks);
  std::vector<std::jthread> threads;
  for (unisono::Communicator& each : unisono::in_process(ranks)) {
    threads.emplace_back([&results, op, comm = std::move(each)]() mutable {
      const int blocks = kBlocks / comm.size();
      Matrix& own = results[comm.rank()];
      for (int at = 0; at < kRows * kColumns; ++at)
        own.push_back(subtree(at / kColumns, at % kColumns, comm.rank() * blocks, blocks));
      comm.all_reduce(own, op);
    });
  }
  threads.clear();
  return results[0];
}

int count_differences(unisono::Op op) {
  const Matrix alone = product_on(1, op);
  int count = 0;
  for (const int ranks : {2, 4, 8}) {
    const Matrix shared = product_on(ranks, op);
    for (size_t at = 0; at < alone.size(); ++at)
      count += std::memcmp(&alone[at], &shared[at], sizeof(bf16)) != 0 ? 1 : 0;
  }
  return count;
}

}  // namespace

int main() {
  const auto rounded_sum = unisono::Reduction::of<bf16>(
      "rounded sum", [](bf16 left, bf16 right) { return add(left, right); });
  const int ours = count_differences(rounded_sum);
  std::printf("With Op::sum, %d elements differ from those on 1 rank.\n",
              count_differences(unisono::Op::sum));
  std::printf("With rounding at each node, %d differ on 2, 4 and 8 ranks.\n", ours);
  return ours == 0 ? 0 : 1;
}
