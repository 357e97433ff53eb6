// A transformer's MLP, y = gelu(x A) B, with its hidden units sharded over the ranks. Each rank
// computes a partial y in symmetric memory, and one all-reduce adds them without a copy.
// Run it with: unisono run -n 4 ./tensor_parallel
#include <algorithm>
#include <cmath>
#include <iostream>
#include <numbers>
#include <span>
#include <vector>

#include <unisono/unisono.hpp>

namespace {

constexpr size_t kTokens = 16;
constexpr size_t kWidth = 128;
constexpr size_t kHidden = 512;

// Stands for a checkpoint, from which any rank can read any value.
float weight(int matrix, size_t row, size_t column) {
  return std::sin(static_cast<float>((row * 37) + (column * 11) + matrix)) / 8;
}

float gelu(float value) { return value * (1 + std::erf(value / std::numbers::sqrt2_v<float>)) / 2; }

// Adds to `y` what the hidden units from `first` to `end` contribute.
void forward(std::span<const float> x, size_t first, size_t end, std::span<float> y) {
  for (size_t token = 0; token < kTokens; ++token) {
    for (size_t unit = first; unit < end; ++unit) {
      float sum = 0;
      for (size_t i = 0; i < kWidth; ++i) sum += x[(token * kWidth) + i] * weight(1, i, unit);
      const float activation = gelu(sum);
      for (size_t i = 0; i < kWidth; ++i)
        y[(token * kWidth) + i] += activation * weight(2, unit, i);
    }
  }
}

}  // namespace

int main() {
  auto comm = unisono::connect();
  std::vector<float> x(kTokens * kWidth);
  if (comm.rank() == 0) {
    for (size_t i = 0; i < x.size(); ++i) x[i] = weight(0, i / kWidth, i % kWidth);
  }
  comm.broadcast(x, /*root=*/0);

  auto y = comm.allocate<float>(kTokens * kWidth);
  forward(x, kHidden * comm.rank() / comm.size(), kHidden * (comm.rank() + 1) / comm.size(), y);
  comm.all_reduce(y);

  // The unsharded layer adds in another order, so it agrees only up to rounding.
  std::vector<float> wanted(y.size());
  forward(x, 0, kHidden, wanted);
  const auto close = [](float a, float b) { return std::abs(a - b) <= 1e-4F * (1 + std::abs(b)); };
  if (!std::ranges::equal(y, wanted, close)) {
    std::cerr << "rank " << comm.rank() << " has a wrong result\n";
    return 1;
  }
  if (comm.rank() == 0) std::cout << comm.size() << " ranks match the unsharded layer\n";
}
