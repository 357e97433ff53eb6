// unisono info
#include <array>

#include <CLI/CLI.hpp>
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <unisono/unisono.hpp>

#include "base/cpu.hpp"
#include "base/errors.hpp"
#include "base/text.hpp"
#include "commands.hpp"
#include "local/lifeline.hpp"
#include "local/segment.hpp"
#include "local/unix_socket.hpp"
#include "reduce/reduce.hpp"

namespace unisono::tools {
namespace {

using namespace internal;

struct Availability {
  std::string name;
  bool available;
  std::string reason;
};

// Tries what a sandbox might deny.
Availability probe_host() {
  const auto obstacle = caught([] {
    const auto segment = Segment::create(Blueprint::for_ranks(1), Sharing::processes);
    const Lifeline lifeline(segment->seat(0).lifeline);
    listen_at(random_token());
  });
  return {"host", true,
          obstacle ? fmt::format("threads only ({})", obstacle->what())
                   : "threads, and processes through shared memory"};
}

int show_info(bool as_json) {
  const std::array backends{probe_host()};
  const size_t cores = allowed_cpus().size();
  if (as_json) {
    nlohmann::ordered_json info{{"version", version()},
                                {"simd", simd_target()},
                                {"cores", cores},
                                {"level2_cache_bytes", caches().level2_bytes},
                                {"last_level_cache_bytes", caches().last_level_bytes}};
    for (const auto& [name, available, reason] : backends) {
      info["backends"].push_back({{"name", name}, {"available", available}, {"reason", reason}});
    }
    fmt::print("{}\n", info.dump(2));
    return 0;
  }
  fmt::print("version   {}\nSIMD      {}\ncores     {}\n", version(), simd_target(), cores);
  fmt::print("caches    {} second-level, {} last-level\nbackends\n",
             format_size(caches().level2_bytes), format_size(caches().last_level_bytes));
  for (const auto& [name, available, reason] : backends) {
    fmt::print("  {:<8}{}: {}\n", name, available ? "available" : "not available", reason);
  }
  return 0;
}

}  // namespace

Action define_info(CLI::App& app) {
  const CLI::Option* json = app.add_flag("--json")->description("Print JSON");
  return [json](const auto& /*arguments*/) { return show_info(json->count() != 0); };
}

}  // namespace unisono::tools
