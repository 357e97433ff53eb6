// Merges the trace files of a job's processes into one timeline.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace unisono::tools {

struct TimelineSummary {
  size_t processes = 0;
  size_t calls = 0;
  uint64_t overwritten = 0;  // earlier calls that the rings no longer had
};

// The trace files among `paths`, and those in the folders among them. Throws if there is none.
std::vector<std::filesystem::path> find_trace_files(const std::vector<std::string>& paths);

// Writes Chrome's trace-event JSON, which Perfetto opens. Leaves `output` alone if a file is bad.
TimelineSummary write_timeline(const std::vector<std::filesystem::path>& files,
                               const std::filesystem::path& output);

}  // namespace unisono::tools
