#pragma once

#include <string>
#include <vector>

#include "bench/measure.hpp"

namespace unisono::tools {

// Prints a table row by row, or one JSON object at the end.
class Report {
 public:
  Report(const Task& task, int ranks, std::string placement, bool as_json);

  void add(const Row& row);
  void finish(uint64_t wrong) const;

 private:
  std::string_view op_name() const { return task_.shape().reduces ? to_string(task_.op) : "none"; }
  std::string_view algorithm_name(const Row& row) const;
  static double algorithm_bandwidth(const Row& row);
  double bus_bandwidth(const Row& row) const;

  Task task_;
  int ranks_;
  std::string placement_;
  bool as_json_;
  std::vector<Row> rows_;
};

}  // namespace unisono::tools
