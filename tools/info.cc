// unisono info
#include <vector>

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <unisono/unisono.hpp>

#include "commands.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "multihost/transport/transport.hpp"
#include "os/cpu.hpp"
#include "reduce/reduce.hpp"
#include "store/pmix_client.hpp"

namespace unisono::tools {
namespace {

using namespace internal;

int show_info(bool as_json) {
  const std::vector<BackendInfo> backends = Collectives::backends();
  const size_t cores = allowed_cpus().size();
  std::string network = "TCP";
  if (const auto obstacle = caught([&] { network += ", " + ucx_name(); }))
    network += fmt::format(" only: {}", obstacle->what());
  const std::string ports = active_rdma_ports();
  if (!ports.empty() && Transport::preferred() != TransportKind::ucx) {
    network += fmt::format(
        ". RDMA ({}) is not being used: on a network that you trust, set UNISONO_TRANSPORT=ucx",
        ports.substr(1));
  }
  std::string pmix;
  if (const auto obstacle = caught([&] { pmix = pmix_version(); })) pmix = obstacle->what();
  if (as_json) {
    nlohmann::ordered_json info{{"version", version()},
                                {"simd", simd_target()},
                                {"cores", cores},
                                {"network", network},
                                {"pmix", pmix},
                                {"level2_cache_bytes", caches().level2_bytes},
                                {"last_level_cache_bytes", caches().last_level_bytes}};
    for (const auto& [name, platform, priority, available, reason] : backends) {
      info["backends"].push_back({{"name", name},
                                  {"platform", platform},
                                  {"priority", priority},
                                  {"available", available},
                                  {"reason", reason}});
    }
    fmt::print("{}\n", info.dump(2));
    return 0;
  }
  fmt::print("version   {}\nSIMD      {}\ncores     {}\n", version(), simd_target(), cores);
  fmt::print("caches    {} second-level, {} last-level\nnetwork   {}\n",
             format_size(caches().level2_bytes), format_size(caches().last_level_bytes), network);
  fmt::print("PMIx      {}\nbackends\n", pmix);
  for (const auto& [name, platform, priority, available, reason] : backends) {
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
