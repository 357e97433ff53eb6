// The variables that a job's ranks start with.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <unisono/store.hpp>

#include "run/job.hpp"

namespace unisono::tools {

using Settings = std::map<std::string, std::string>;

// The variables that all ranks share. `store` is the store that this node serves, if any.
Settings settings_for(const Job& job, const TcpStoreServer* store);

// Adds or replaces the variables that differ between ranks.
void set_rank(Settings& settings, int rank, int local_rank, int restarts);

// This process's environment, overridden by `settings`, as NAME=value.
std::vector<std::string> environment_with(const Settings& settings);

}  // namespace unisono::tools
