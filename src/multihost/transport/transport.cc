// Chooses between the two transports.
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

TransportKind Transport::preferred() {
  if (const std::optional<std::string> named = environment_variable("UNISONO_TRANSPORT")) {
    const std::string name = lowercase(trim(*named));
    if (name == "tcp") return TransportKind::tcp;
    if (name == "ucx") return TransportKind::ucx;
    reject("UNISONO_TRANSPORT is {}, but must be tcp or ucx", quote(*named, 40));
  }
  // Only UCX can honour a list of its devices.
  const bool is_wanted = environment_variable("UCX_NET_DEVICES") ||
                         (environment_variable("UCX_TLS") != "tcp" && !active_rdma_ports().empty());
  return is_wanted && !caught(ucx_name) ? TransportKind::ucx : TransportKind::tcp;
}

std::unique_ptr<Transport> Transport::open(TransportKind kind, const Interface& interface,
                                           int rank) {
  return kind == TransportKind::ucx ? open_ucx_transport(interface, rank)
                                    : open_tcp_transport(interface, rank);
}

std::string Transport::name_of(TransportKind kind) {
  return kind == TransportKind::ucx ? ucx_name() : "TCP";
}

}  // namespace unisono::internal
