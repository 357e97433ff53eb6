// Loads and configures UCX.
#include "multihost/transport/ucx_context.hpp"

#include <filesystem>
#include <fstream>
#include <vector>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "os/library.hpp"
#include "os/shared_by_id.hpp"

namespace unisono::internal {
namespace {

// Sets UCX's environment variables while the library loads. By default UCX patches the memory
// allocation calls, installs signal handlers, and logs to the program's stdout, for example on each
// lost peer, which Unisono reports anyway. Only the environment can turn those off.
class LoadingEnvironment {
 public:
  LoadingEnvironment() {
    for (const auto& [name, value] : {std::pair{"UCX_MEM_EVENTS", "n"},
                                      {"UCX_DEBUG_SIGNO", "0"},
                                      {"UCX_HANDLE_ERRORS", "none"},
                                      {"UCX_LOG_LEVEL", "fatal"}}) {
      if (!environment_variable(name) && setenv(name, value, 1) == 0) added_.push_back(name);
    }
  }
  LoadingEnvironment(const LoadingEnvironment&) = delete;
  LoadingEnvironment& operator=(const LoadingEnvironment&) = delete;
  ~LoadingEnvironment() {
    for (const char* name : added_) unsetenv(name);
  }

 private:
  std::vector<const char*> added_;
};

Ucx load_ucx() {
  const LoadingEnvironment environment;
  const Library library("UCX, which joins hosts,", "libucp.so.0",
                        "Install libucx0 with apt, or ucx from conda-forge");
  Ucx functions{};
#define UNISONO_LOAD(name) library.find(functions.name, #name);
  UNISONO_UCX_FUNCTIONS(UNISONO_LOAD)
#undef UNISONO_LOAD
  unsigned release = 0;
  functions.ucp_get_version(&functions.major, &functions.minor, &release);
  if (std::pair(functions.major, functions.minor) < std::pair(1U, 13U)) {
    throw Error(Code::unsupported, fmt::format("UCX {}.{} is too old. Install 1.13 or later",
                                               functions.major, functions.minor));
  }
  return functions;
}

// The number of live contexts, including those inherited through fork(). UCX runs a thread for as
// long as any context lives, and a forked child does not inherit that thread.
std::atomic<int> contexts_with_parents{0};

std::atomic<int>& contexts_here() {
  struct Count {
    std::atomic<int> value{0};
  };
  return per_process<Count>().value;
}

// Returns ",device:port" for each active RDMA port, for appending to UCX_NET_DEVICES.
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

// Applies Unisono's settings, except where the user has set the same UCX variable.
void configure(ucp_config_t* config, const Interface& interface) {
  const auto set = [&](const std::string& group, const std::string& name,
                       const std::string& value) {
    if (environment_variable(("UCX_" + group + name).c_str())) return;
    const bool takes_group = std::pair(ucx().major, ucx().minor) >= std::pair(1U, 17U);
    UNISONO_UCX(ucp_config_modify, config, ((takes_group ? group : "") + name).c_str(),
                value.c_str());
  };
  const std::string rdma = active_rdma_ports();
  set("", "NET_DEVICES", interface.name + rdma);
  // Over TCP, UCX's rendezvous protocol saves no copy, and costs a round trip.
  if (rdma.empty()) set("", "RNDV_THRESH", "inf");
  // TCP has keep-alives of its own, and UCX's need the endpoint handshake that ucx_transport.cc
  // avoids.
  if (rdma.empty()) set("", "KEEPALIVE_INTERVAL", "inf");
  // Containers on one machine would otherwise be taken to share memory.
  set("", "TLS", "^sm");
  set("TCP_", "AF_PRIO", interface.is_ipv6() ? "inet6" : "inet");
  // Newer versions of UCX skip bridge interfaces unless told otherwise. Older versions do not know
  // the setting, so an error is ignored.
  if (std::filesystem::exists("/sys/class/net/" + interface.name + "/bridge"))
    caught([&] { set("TCP_", "BRIDGE_ENABLE", "y"); });
  // A blocking connect to a host that is cut off would outlast every deadline.
  set("TCP_", "CONN_NB", "y");
  // Segments of this size move half a pipeline chunk in one system call. The send and receive sizes
  // must suit each other, so neither is set if the user has set one.
  if (environment_variable("UCX_TCP_TX_SEG_SIZE") || environment_variable("UCX_TCP_RX_SEG_SIZE"))
    return;
  set("TCP_", "TX_SEG_SIZE", "260K");
  set("TCP_", "RX_SEG_SIZE", "260K");
}

}  // namespace

const Ucx& ucx() {
  static const Ucx functions = load_ucx();
  return functions;
}

void check_ucx(ucs_status_t status, const char* function) {
  if (status == UCS_OK) return;
  throw Error(status == UCS_ERR_NO_MEMORY ? Code::out_of_memory : Code::system,
              fmt::format("{}: {}. UCX_LOG_LEVEL=diag shows why", function,
                          ucx().ucs_status_string(status)));
}

std::shared_ptr<ucp_context> context_for(const Interface& interface) {
  return shared_by_id<ucp_context>(digest(interface.name + ' ' + interface.ip), [&] {
    if (contexts_with_parents > contexts_here())
      throw Error(Code::unsupported,
                  "this process was forked from one that was using UCX, which does not survive "
                  "that. Fork first, or start a new program");
    ucp_config_t* config = nullptr;
    UNISONO_UCX(ucp_config_read, nullptr, nullptr, &config);
    const std::shared_ptr<ucp_config_t> owner(config, ucx().ucp_config_release);
    configure(config, interface);

    ucp_params_t wanted{};
    wanted.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
    wanted.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
    wanted.mt_workers_shared = 1;
    ucp_context_h context = nullptr;
    UNISONO_UCX(ucp_init_version, UCP_API_MAJOR, UCP_API_MINOR, &wanted, config, &context);
    ++contexts_here();
    ++contexts_with_parents;
    return std::shared_ptr<ucp_context>(context, [](ucp_context_h done) {
      ucx().ucp_cleanup(done);
      --contexts_with_parents;
      --contexts_here();
    });
  });
}

}  // namespace unisono::internal
