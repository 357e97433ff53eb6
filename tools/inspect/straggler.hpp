// Finds, from the ranks' totals, a rank that keeps the others of its group waiting.
#pragma once

#include <optional>

#include "inspect/report.hpp"

namespace unisono::tools {

// From 0 to 1: the share of its time that a rank waited, and of its calls that it was last in.
double waiting_share(const Statistics& totals);
double last_share(const Statistics& totals);

struct Straggler {
  const RankReport* rank;
  double others_waiting;  // their mean waiting_share()
  bool is_often_last;
};

std::optional<Straggler> find_straggler(const GroupReport& group);

}  // namespace unisono::tools
