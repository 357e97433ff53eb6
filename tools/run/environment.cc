#include "run/environment.hpp"

#include <unistd.h>

#include <fmt/format.h>

#include "bootstrap/job_key.hpp"
#include "bootstrap/launcher.hpp"
#include "core/text.hpp"
#include "net/address.hpp"

namespace unisono::tools {
namespace {

// The address at which PyTorch's rank 0 is to serve its own store. If several nodes use a file
// store, no address is known, and the user must set MASTER_ADDR and MASTER_PORT.
std::optional<internal::Address> place_for_pytorch(const Job& job) {
  if (job.nodes == 1) {
    internal::Address free_port{"127.0.0.1", 0};
    internal::listen_on(free_port);
    return free_port;
  }
  if (!job.store.starts_with("tcp://")) return std::nullopt;
  internal::Address address = internal::Address::parse(job.store.substr(6));
  ++address.port;
  return address;
}

}  // namespace

Settings settings_for(const Job& job, const TcpStoreServer* store) {
  const std::string size = std::to_string(job.nodes * job.ranks);
  Settings settings{{"UNISONO_SIZE", size},
                    {"UNISONO_STORE", job.store},
                    {"WORLD_SIZE", size},
                    {"LOCAL_WORLD_SIZE", std::to_string(job.ranks)}};
  if (job.store.empty() && store != nullptr) {
    settings["UNISONO_STORE"] = "tcp://" + store->address();
    settings["UNISONO_TOKEN"] = store->token();
    if (internal::user_token().empty()) settings[internal::kRunTokenVariable] = store->token();
  } else {
    settings["UNISONO_TOKEN"] = internal::user_token();  // not that of an outer launcher's store
  }
  settings[internal::kRunStoreVariable] = settings["UNISONO_STORE"];
  if (job.timeout) settings["UNISONO_TIMEOUT"] = fmt::format("{}ms", job.timeout->count());
  if (const std::optional<internal::Address> master = place_for_pytorch(job)) {
    using internal::environment_variable;
    settings["MASTER_ADDR"] = environment_variable("MASTER_ADDR").value_or(master->host);
    settings["MASTER_PORT"] =
        environment_variable("MASTER_PORT").value_or(std::to_string(master->port));
  }
  return settings;
}

void set_rank(Settings& settings, int rank, int local_rank, int restarts) {
  settings["UNISONO_RESTARTS"] = std::to_string(restarts);
  settings["LOCAL_RANK"] = std::to_string(local_rank);
  settings["UNISONO_RANK"] = settings["RANK"] = std::to_string(rank);
  settings[internal::kRunPlaceVariable] = fmt::format("{}/{}", rank, settings["UNISONO_SIZE"]);
}

std::vector<std::string> environment_with(const Settings& settings) {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    if (!settings.contains(variable.substr(0, variable.find('=')))) variables.push_back(variable);
  }
  for (const auto& [name, value] : settings) variables.push_back(fmt::format("{}={}", name, value));
  return variables;
}

}  // namespace unisono::tools
