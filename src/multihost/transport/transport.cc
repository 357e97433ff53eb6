// Which transport a rank asks for, and whether its host has RDMA.
#include "multihost/transport/transport.hpp"

#include <filesystem>
#include <fstream>

#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono::internal {

std::string active_rdma_ports() {
  namespace files = std::filesystem;
  std::string names;
  std::error_code ignored;
  for (const auto& device : files::directory_iterator("/sys/class/infiniband", ignored)) {
    for (const auto& port : files::directory_iterator(device.path() / "ports", ignored)) {
      std::string state;
      std::getline(std::ifstream(port.path() / "state"), state);
      if (state.ends_with(" ACTIVE"))
        names += fmt::format(",{}:{}", device.path().filename().string(),
                             port.path().filename().string());
    }
  }
  return names;
}

// UCX authenticates nobody, so it is never the default.
TransportKind Transport::preferred() {
  const std::string named = environment_variable("UNISONO_TRANSPORT").value_or("");
  const std::string name = lowercase(named);
  if (name.empty() || name == "tcp") return TransportKind::tcp;
  if (name != "ucx") reject("UNISONO_TRANSPORT is {}, but must be tcp or ucx", quote(named, 40));
  if (encryption_setting() == Encryption::on)
    reject("UNISONO_ENCRYPT is on, but UCX cannot encrypt. Unset that, or UNISONO_TRANSPORT");
  return TransportKind::ucx;
}

}  // namespace unisono::internal
