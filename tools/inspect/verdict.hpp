// Sorts groups into jobs, and says in one sentence what holds each job up.
#pragma once

#include <string>
#include <vector>

#include "inspect/report.hpp"

namespace unisono::tools {

struct Verdict {
  std::string text;
  // The ranks at the ends of the chains of waits, those of a deadlock, or the straggler.
  std::vector<int> at_fault = {};
  internal::Millis longest_wait = {};
  bool has_timed_out = false;
};

// Groups that are joined by the processes they share.
struct JobReport {
  std::vector<const GroupReport*> groups;
  Verdict verdict;  // with the job's numbers for ranks
};

std::vector<JobReport> find_jobs(const Survey& found);

// The verdict on one group alone, with its own numbers for ranks.
Verdict verdict_on(const GroupReport& group);

// Whether the group has a long wait, a failure, a straggler, or a rank that is stopped or dead.
bool has_news(const GroupReport& group);

}  // namespace unisono::tools
