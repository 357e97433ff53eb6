// The subcommands of `unisono`.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace unisono::tools {

// Runs a subcommand once its flags are parsed, and returns the exit status. `arguments` is the
// whole command line.
using Action = std::function<int(const std::vector<std::string>& arguments)>;

// Each function declares one subcommand's flags on `app`.
Action define_run(CLI::App& app);
Action define_nccl(CLI::App& app);
Action define_bench(CLI::App& app);
Action define_inspect(CLI::App& app);
Action define_trace(CLI::App& app);
Action define_info(CLI::App& app);

}  // namespace unisono::tools
