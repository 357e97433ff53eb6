// Heat spreading over a plate that is cut into strips. Each rank puts its edge rows straight into
// its neighbours' halos, and waits only for theirs: there is no barrier in the loop. Run it with:
// unisono run -n 4 ./halo
#include <array>
#include <cstdint>
#include <iostream>
#include <span>
#include <vector>

#include <unisono/unisono.hpp>

namespace {

constexpr size_t kColumns = 64;
constexpr size_t kRows = 16;  // of a strip, which also has a halo row above and below
constexpr uint64_t kSteps = 200;

// The border stays at 0.
void diffuse(std::span<const double> from, std::span<double> to) {
  for (size_t at = kColumns; at < from.size() - kColumns; ++at) {
    if (at % kColumns == 0 || at % kColumns == kColumns - 1) continue;
    to[at] = (from[at - 1] + from[at + 1] + from[at - kColumns] + from[at + kColumns]) / 4;
  }
}

// Fills a grid whose first row is row `top` of the plate, which has `rows` rows inside its border.
void heat(std::span<double> grid, size_t top, size_t rows) {
  for (size_t at = 0; at < grid.size(); ++at) {
    const size_t row = top + (at / kColumns);
    const size_t column = at % kColumns;
    const bool border = row == 0 || row > rows || column == 0 || column == kColumns - 1;
    grid[at] = border ? 0 : static_cast<double>(row * column % 100);
  }
}

std::vector<double> solve_alone(size_t rows) {
  std::vector<double> now((rows + 2) * kColumns);
  std::vector<double> next = now;
  heat(now, 0, rows);
  for (uint64_t step = 0; step < kSteps; ++step) {
    diffuse(now, next);
    now.swap(next);
  }
  return {now.begin() + kColumns, now.end() - kColumns};
}

}  // namespace

int main() {
  using unisono::Compare;
  using unisono::SignalOp;
  auto comm = unisono::connect();
  const int above = comm.rank() - 1;
  const int below = comm.rank() + 1;

  // Steps alternate between two grids. A neighbour can be at most one step ahead, so it writes to
  // the halo of the grid that we are not reading.
  std::array grids{comm.allocate<double>((kRows + 2) * kColumns),
                   comm.allocate<double>((kRows + 2) * kColumns)};
  auto signals = comm.allocate<uint64_t>(2);
  uint64_t* const from_above = &signals[0];
  uint64_t* const from_below = &signals[1];
  heat(grids[0], comm.rank() * kRows, comm.size() * kRows);

  for (uint64_t step = 1; step <= kSteps; ++step) {
    auto& next = grids.at(step % 2);
    diffuse(grids.at((step - 1) % 2), next);
    const auto row = [&](size_t index) { return next.slice(index * kColumns, kColumns); };
    if (above >= 0) comm.put_signal(row(kRows + 1), row(1), from_below, step, SignalOp::set, above);
    if (below < comm.size())
      comm.put_signal(row(0), row(kRows), from_above, step, SignalOp::set, below);
    if (above >= 0) comm.wait_signal(from_above, Compare::ge, step, above);
    if (below < comm.size()) comm.wait_signal(from_below, Compare::ge, step, below);
  }

  std::vector<double> plate(comm.size() * kRows * kColumns);
  comm.gather(grids.at(kSteps % 2).slice(kColumns, kRows * kColumns), plate, /*root=*/0);
  if (comm.rank() != 0) return 0;
  const bool right = plate == solve_alone(comm.size() * kRows);
  std::cout << comm.size() << " strips " << (right ? "match" : "differ from")
            << " the whole plate\n";
  return right ? 0 : 1;
}
