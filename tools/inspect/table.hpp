// The form of a survey that people read.
#pragma once

#include "inspect/verdict.hpp"

namespace unisono::tools {

enum class Shown { news, active, all };

// Prints a table for each group that is to be shown, and a verdict for each job.
void print_jobs(const std::vector<JobReport>& jobs, Shown shown);

}  // namespace unisono::tools
