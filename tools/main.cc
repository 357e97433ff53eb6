#include <array>
#include <cstdio>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include <unisono/unisono.hpp>

#include "commands.hpp"
#include "core/errors.hpp"

namespace unisono::tools {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

struct Subcommand {
  const char* name;
  const char* summary;
  Action (*define)(CLI::App&);
};

constexpr std::array kSubcommands = {
    Subcommand{"run", "Start a program as several ranks", define_run},
    Subcommand{"nccl", "Run a program that uses NCCL with Unisono in front", define_nccl},
    Subcommand{"bench", "Measure a collective and check its results", define_bench},
    Subcommand{"inspect", "Show which rank a job is waiting for", define_inspect},
    Subcommand{"trace", "Merge a job's UNISONO_TRACE into a file for Perfetto", define_trace},
    Subcommand{"info", "Show the version, the machine and the backends", define_info},
};

// A subcommand gets a parser of its own, so that the arguments of the program that `run` starts are
// never taken for ours.
int dispatch(const std::vector<std::string>& arguments) {
  CLI::App app("Fast, exact collectives across threads and processes", "unisono");
  Action action = [&](const auto& /*arguments*/) {
    fmt::print("{}", app.help());
    return kBadUsage;
  };
  auto rest = arguments.begin() + 1;
  const auto* chosen = std::ranges::find_if(kSubcommands, [&](const Subcommand& subcommand) {
    return rest != arguments.end() && *rest == subcommand.name;
  });
  if (chosen != kSubcommands.end()) {
    app.name(fmt::format("unisono {}", *rest++))->description(chosen->summary);
    action = chosen->define(app);
  } else {
    app.set_version_flag("--version", std::string(version()));
    for (const Subcommand& each : kSubcommands) app.add_subcommand(each.name, each.summary);
  }
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), std::make_reverse_iterator(rest)));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  return action(arguments);
}

int report(const std::exception& error, int status) {
  std::fprintf(stderr, "unisono: %s\n", error.what());
  return status;
}

}  // namespace
}  // namespace unisono::tools

int main(int argc, char** argv) {
  using namespace unisono::tools;
  try {
    const int status = dispatch({argv, argv + argc});
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      throw unisono::internal::os_error("cannot write the output");
    return status;
  } catch (const unisono::Error& error) {
    return report(error, error.code() == unisono::Code::invalid_argument ? kBadUsage : kFailed);
  } catch (const std::exception& error) {
    return report(error, kFailed);
  }
}
