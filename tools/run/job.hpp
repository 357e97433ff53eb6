// Starts the ranks of a job, and leaves no process behind.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace unisono::tools {

struct Job {
  std::vector<std::string> command;
  int ranks = 1;  // on each node
  int nodes = 1;
  int node = 0;
  std::string store = {};  // a URL, which all nodes reach
  bool bind = true;
  bool prefix = false;
  std::optional<std::chrono::milliseconds> timeout = {};  // becomes UNISONO_TIMEOUT

  int max_failures = 0;  // how many ranks of each node may fail without failing the job
  int max_restarts = 0;  // how often each node starts a failed rank again, before that counts

  // After a rank fails, how long the others get to end by themselves. Also how long the
  // processes get that the ranks leave running.
  std::chrono::milliseconds grace = std::chrono::seconds(3);
};

// Returns the status of the first rank to fail, as a shell would give it, or else 0. The calling
// process must have no other thread, and should exit afterwards.
int launch(const Job& job);

}  // namespace unisono::tools
