// A client of the PMIx server of the launcher that started this process. libpmix is loaded at first
// use. Without it, calls throw `unsupported`.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "core/wait.hpp"
#include "os/task.hpp"
#include "store/pmix_abi.hpp"

namespace unisono::internal {

// The process's connection to the server: use per_process<PmixClient>(). libpmix counts calls of
// PMIx_Init, so a running MPI shares it. A launcher fails the job if a process ends while
// connected, as it would with _exit(). So the connection lasts only as long as a set-up.
class PmixClient {
 public:
  // Runs `request` on a thread of its own, because libpmix's calls have no time-out. Returns
  // whether it ended in time. If not, it goes on, and later requests wait for it.
  bool run(Millis timeout, std::function<void()> request);

  // Open MPI 4's MPI_Init fails once this rank has disconnected. If that call may still come, the
  // connection stays until exit(). Open MPI 5's fails unless the rank has disconnected.
  void release();

  // ---- Only inside a request. Each connects if need be.

  // A string or a number that describes the job, as text.
  std::string get(const char* key);
  // Replaces any value that this rank has published under `key`.
  void publish(const std::string& key, std::string value);
  // Does not wait for the key, and returns the empty text if nobody has published it.
  std::string look_up(const std::string& key);

 private:
  void connect();
  void disconnect();

  std::timed_mutex mutex_;  // guards task_
  std::optional<Task> task_;
  std::atomic<bool> is_connected_ = false;
  // These two belong to the running task.
  pmix::Proc job_{};
  int init_status_ = pmix::kSuccess;
};

struct PmixJob {
  int size;
  int ranks_on_this_host;
};

PmixJob ask_pmix_for_job(SupervisedWait& wait);

std::string pmix_version();

}  // namespace unisono::internal
