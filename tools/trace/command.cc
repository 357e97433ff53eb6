// unisono trace
#include <sys/stat.h>

#include <memory>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "commands.hpp"
#include "os/private_file.hpp"
#include "trace/timeline.hpp"

namespace unisono::tools {

Action define_trace(CLI::App& app) {
  const auto paths = std::make_shared<std::vector<std::string>>();
  const auto output = std::make_shared<std::string>("trace.json");
  app.add_option("folder", *paths, "The job's UNISONO_TRACE, or a copy from each of its hosts")
      ->type_name("FOLDER")
      ->required();
  app.add_option("-o,--output", *output, "Where to write (default: trace.json)")->type_name("FILE");
  return [paths, output](const auto& /*arguments*/) {
    umask(S_IRWXG | S_IRWXO);  // the output is as private as the traces
    for (std::string& path : *paths) path = internal::typed_path(path);
    *output = internal::typed_path(*output);
    const TimelineSummary summary = write_timeline(find_trace_files(*paths), *output);
    fmt::print("Wrote {}, which Perfetto opens. Processes: {}. Calls: {}.", *output,
               summary.processes, summary.calls);
    if (summary.overwritten != 0)
      fmt::print(" Earlier calls that were overwritten: {}.", summary.overwritten);
    fmt::print("\n");
    return 0;
  };
}

}  // namespace unisono::tools
