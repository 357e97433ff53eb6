#include "bench/report.hpp"

#include <cstdio>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "reduce/reduce.hpp"

namespace unisono::tools {

Report::Report(const Task& task, int ranks, std::string placement, bool as_json)
    : task_(task), ranks_(ranks), placement_(std::move(placement)), as_json_(as_json) {
  if (as_json_) return;
  fmt::print("# Unisono {}: {}{}{}, {} rank{} ({}), {}\n#\n", version(), task.name(),
             task.in_place ? " in place" : "",
             std::string(task.symmetric ? " on symmetric memory" : "") +
                 (task.fresh ? " with fresh data" : ""),
             ranks, ranks == 1 ? "" : "s", placement_, internal::simd_target());
  constexpr std::string_view kHeading =
      "#{:>11} {:>11} {:>9} {:>8} {:>11} {:>8} {:>8} {:>7}{:>11}\n";
  fmt::print(kHeading, "size", "count", "type", "op", "time", "algbw", "busbw", "#wrong",
             "algorithm");
  fmt::print("#{:>11} {:>11} {:>30} {:>8} {:>8}\n", "(B)", "(elements)", "(us)", "(GB/s)",
             "(GB/s)");
}

std::string_view Report::algorithm_name(const Row& row) const {
  return task_.sendrecv ? "none" : to_string(row.algorithm);
}

double Report::algorithm_bandwidth(const Row& row) {
  return static_cast<double>(row.bytes) / row.seconds / 1e9;
}

double Report::bus_bandwidth(const Row& row) const {
  return algorithm_bandwidth(row) * task_.bus_factor(ranks_);
}

void Report::add(const Row& row) {
  rows_.push_back(row);
  if (as_json_) return;
  fmt::print("{:>12} {:>11} {:>9} {:>8} {:>11.2f} {:>8.2f} {:>8.2f} {:>7}{:>11}\n", row.bytes,
             row.count, to_string(task_.dtype), op_name(), row.seconds * 1e6,
             algorithm_bandwidth(row), bus_bandwidth(row), row.wrong, algorithm_name(row));
  std::fflush(stdout);
}

void Report::finish(uint64_t wrong) const {
  if (!as_json_) {
    fmt::print("#\n# Wrong elements: {} {}\n", wrong, wrong == 0 ? "OK" : "FAILED");
    return;
  }
  nlohmann::ordered_json json{{"version", version()},
                              {"collective", task_.name()},
                              {"ranks", ranks_},
                              {"placement", placement_},
                              {"simd", internal::simd_target()},
                              {"dtype", to_string(task_.dtype)},
                              {"op", op_name()},
                              {"in_place", task_.in_place},
                              {"symmetric", task_.symmetric},
                              {"fresh", task_.fresh},
                              {"wrong", wrong}};
  for (const Row& row : rows_) {
    json["rows"].push_back({{"bytes", row.bytes},
                            {"count", row.count},
                            {"time_us", row.seconds * 1e6},
                            {"algbw_gbps", algorithm_bandwidth(row)},
                            {"busbw_gbps", bus_bandwidth(row)},
                            {"wrong", row.wrong},
                            {"algorithm", algorithm_name(row)}});
  }
  fmt::print("{}\n", json.dump(2));
}

}  // namespace unisono::tools
