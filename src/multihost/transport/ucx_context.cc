// Loads and configures UCX.
#include "multihost/transport/ucx_context.hpp"

#include <dlfcn.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <ucm/api/ucm.h>
#include <ucs/debug/log_def.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <map>
#include <vector>

#include "core/errors.hpp"
#include "core/scope_exit.hpp"
#include "core/text.hpp"
#include "multihost/transport/transport.hpp"
#include "os/library.hpp"
#include "os/shared_by_id.hpp"

namespace unisono::internal {
namespace {

// The value that the user or the site has given to the variable UCX_`name`, in the environment or
// in a ucx.conf. UCX's own parser reads it, as the only field of a table, since the places and the
// syntax of those files depend on the build.
std::optional<std::string> site_setting(const Ucx& functions, const std::string& name) {
  // These mirror the leading members of ucs_config_field_t and ucs_config_global_list_entry_t,
  // whose sizes differ between versions. The zeros that follow a field also end its table.
  struct Field {
    const char* name;
    const char* default_value;
    const char* description;
    size_t offset;
    int (*read)(const char* text, void* value, const void* argument);
    std::array<void*, 2> write_and_clone;
    void (*release)(void* value, const void* argument);
    std::array<void*, 32> zeros;
  };
  struct Table {
    const char* name;
    const char* prefix;
    Field* fields;
    std::array<void*, 16> zeros;
  };
  const auto read = [](const char* text, void* value, const void* /*argument*/) {
    *static_cast<const char**>(value) = text;
    return 1;
  };
  const char* const unset = "unset";
  Field field{name.c_str(), unset, "", 0, read, {}, [](void*, const void*) {}, {}};
  Table table{"", nullptr, &field, {}};
  const char* value = unset;
  if (std::pair(functions.major, functions.minor) >= std::pair(1U, 15U)) {
    using Fill = ucs_status_t (*)(void*, Table*, const char*, int);
    reinterpret_cast<Fill>(functions.fill_options)(static_cast<void*>(&value), &table, "UCX_", 1);
  } else {
    using Fill = ucs_status_t (*)(void*, Field*, const char*, const char*, int);
    reinterpret_cast<Fill>(functions.fill_options)(static_cast<void*>(&value), &field, "UCX_",
                                                   nullptr, 1);
  }
  return value == unset ? std::nullopt : std::optional<std::string>(value);
}

bool is_ucx_loaded() {
  void* handle = dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD);
  if (handle != nullptr) dlclose(handle);
  return handle != nullptr;
}

// As it loads, UCX rewrites the code of mmap and its relatives, which can crash a thread that is
// running them. Only the environment can prevent that.
Library open_ucx(bool with_memory_hooks) {
  if (!with_memory_hooks) setenv("UCX_MEM_EVENTS", "n", 1);
  const ScopeExit afterwards([&] {
    if (!with_memory_hooks) unsetenv("UCX_MEM_EVENTS");
  });
  return {"UCX, which RDMA needs,", "libucp.so.0",
          "Install libucx0 with apt, or ucx from conda-forge"};
}

// Gives UCX the setting that open_ucx() hid. UCX then installs its memory hooks once another user
// creates a registration cache.
void allow_memory_hooks(const Library& library, const Ucx& functions) {
  ucm_global_config_t* options = nullptr;
  int (*parse_bool)(const char*, void*, const void*) = nullptr;
  library.find(options, "ucm_global_opts");
  library.find(parse_bool, "ucs_config_sscanf_bool");
  parse_bool(site_setting(functions, "MEM_EVENTS").value_or("y").c_str(), &options->enable_events,
             nullptr);
}

// The state of the signals that UCX takes over as it loads, unless the site has chosen others.
class SignalsBeforeUcx {
 public:
  SignalsBeforeUcx() {
    for (const int signal : {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE})
      handlers_[signal] = handler_of(signal);
    sigaltstack(nullptr, &stack_);
  }

  // Removes UCX's handlers, except those that the site asks for.
  void restore(const Library& library, const Ucx& functions) const {
    void (*remove_handler)(int) = nullptr;
    library.find(remove_handler, "ucs_debug_disable_signal");
    const bool keeps_debug = site_setting(functions, "DEBUG_SIGNO").has_value();
    const bool keeps_errors =
        site_setting(functions, "HANDLE_ERRORS") || site_setting(functions, "ERROR_SIGNALS");
    for (const auto& [signal, handler] : handlers_) {
      if (!(signal == SIGHUP ? keeps_debug : keeps_errors) && handler_of(signal) != handler)
        remove_handler(signal);
    }
    if (!keeps_errors) sigaltstack(&stack_, nullptr);
  }

 private:
  static sighandler_t handler_of(int signal) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    return action.sa_handler;
  }

  std::map<int, sighandler_t> handlers_;
  stack_t stack_{};
};

thread_local std::string* scope_error = nullptr;
std::atomic<bool> keeps_ucx_log{false};

[[gnu::format(printf, 6, 0)]] ucs_log_func_rc_t on_ucx_log(
    const char* /*file*/, unsigned /*line*/, const char* /*function*/, ucs_log_level_t level,
    const ucs_log_component_config_t* /*component*/, const char* format,
    va_list arguments) noexcept {
  if (scope_error == nullptr || level == UCS_LOG_LEVEL_FATAL) return UCS_LOG_FUNC_RC_CONTINUE;
  if (level == UCS_LOG_LEVEL_ERROR && scope_error->empty()) {
    std::array<char, 400> line{};
    std::vsnprintf(line.data(), line.size(), format, arguments);
    caught([&] { *scope_error = line.data(); });
  }
  return keeps_ucx_log ? UCS_LOG_FUNC_RC_CONTINUE : UCS_LOG_FUNC_RC_STOP;
}

Ucx load_ucx() {
  require_room_for_ucx();
  const bool is_first_user = !is_ucx_loaded();
  const bool defers_hooks = is_first_user && !environment_variable("UCX_MEM_EVENTS");
  const SignalsBeforeUcx signals;
  const Library library = open_ucx(!defers_hooks);
  Ucx functions{};
  library.find(functions.ucp_get_version, "ucp_get_version");
  library.find(functions.fill_options, "ucs_config_parser_fill_opts");
  unsigned release = 0;
  functions.ucp_get_version(&functions.major, &functions.minor, &release);
  if (is_first_user) signals.restore(library, functions);
  if (defers_hooks) allow_memory_hooks(library, functions);
  if (std::pair(functions.major, functions.minor) < std::pair(1U, 13U)) {
    throw Error(Code::unsupported, fmt::format("UCX {}.{} is too old. Install 1.13 or later",
                                               functions.major, functions.minor));
  }
#define UNISONO_LOAD(name) library.find(functions.name, #name);
  UNISONO_UCX_FUNCTIONS(UNISONO_LOAD)
#undef UNISONO_LOAD
  keeps_ucx_log = site_setting(functions, "LOG_LEVEL") || site_setting(functions, "LOG_FILE");
  decltype(&ucs_log_push_handler) push_handler = nullptr;
  library.find(push_handler, "ucs_log_push_handler");
  push_handler(on_ucx_log);
  return functions;
}

// The limit on the memory that RDMA may pin, unless there is none, or it does not bind this
// process.
std::optional<uint64_t> locked_memory_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur > uint64_t{1} << 40 || active_rdma_ports().empty()) return std::nullopt;
  // Only a process with CAP_IPC_LOCK can lock more than the limit. No page is touched.
  const Mapping more(Fd(), limit.rlim_cur + getpagesize());
  if (mlock2(more.data(), more.bytes(), MLOCK_ONFAULT) == 0) return std::nullopt;
  return limit.rlim_cur;
}

std::string advice_on_locked_memory(uint64_t limit) {
  return fmt::format(
      "RDMA pins memory, and ulimit -l is {}. Raise it to unlimited, or unset UNISONO_TRANSPORT",
      format_size(limit));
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

// Applies Unisono's settings, except where the user or the site has set the same variable.
void configure(ucp_config_t* config, const Interface& interface) {
  const auto set = [&](const std::string& group, const std::string& name,
                       const std::string& value) {
    if (site_setting(ucx(), group + name)) return;
    const bool takes_group = std::pair(ucx().major, ucx().minor) >= std::pair(1U, 17U);
    UNISONO_UCX(ucp_config_modify, config, ((takes_group ? group : "") + name).c_str(),
                value.c_str());
  };
  const std::string rdma = active_rdma_ports();
  if (site_setting(ucx(), "TLS")) {
    set("", "NET_DEVICES", interface.name + rdma);
  } else if (rdma.empty()) {
    throw Error(Code::unsupported,
                "UNISONO_TRANSPORT is ucx, but this host has no active RDMA port. Unset it, or set "
                "UCX_TLS to let UCX use something else");
  }
  // Over TCP, UCX's rendezvous protocol saves no copy, and costs a round trip.
  // Over RDMA, messages must stay below both limits, because their memory is not registered. UCX
  // would register it each time, and some versions crash if such a rendezvous loses its peer.
  static_assert(kMaxMessageBytes < (150 << 10));
  set("", "RNDV_THRESH", rdma.empty() ? "inf" : "160K");
  if (!rdma.empty()) set("", "ZCOPY_THRESH", "160K");
  // UCX's keep-alives need the endpoint handshake that ucx_transport.cc avoids. TCP's would break
  // an idle connection to a host that is suspended for half a minute.
  if (rdma.empty()) set("", "KEEPALIVE_INTERVAL", "inf");
  if (rdma.empty()) set("TCP_", "KEEPIDLE", "inf");
  // A registration cache would install UCX's memory hooks. Unisono registers its buffers once.
  set("", "RCACHE_ENABLE", "n");
  // Containers on one machine would otherwise be taken to share memory. UCX's TCP lets anyone in.
  set("", "TLS", "^sm,tcp");
  if (!site_setting(ucx(), "TLS")) return;
  set("TCP_", "AF_PRIO", interface.is_ipv6() ? "inet6" : "inet");
  // Newer versions of UCX skip bridge interfaces unless told otherwise. Older versions do not know
  // the setting, so an error is ignored.
  if (std::filesystem::exists("/sys/class/net/" + interface.name + "/bridge"))
    caught([&] { set("TCP_", "BRIDGE_ENABLE", "y"); });
  // A blocking connect to a host that is cut off would outlast every deadline.
  set("TCP_", "CONN_NB", "y");
  // Segments of this size move one piece of bulk data in one system call. The send and receive
  // sizes must suit each other, so neither is set if the user has set one.
  if (site_setting(ucx(), "TCP_TX_SEG_SIZE") || site_setting(ucx(), "TCP_RX_SEG_SIZE")) return;
  set("TCP_", "TX_SEG_SIZE", "260K");
  set("TCP_", "RX_SEG_SIZE", "260K");
}

}  // namespace

const Ucx& ucx() {
  static const Ucx functions = load_ucx();
  return functions;
}

UcxScope::UcxScope(std::string& logged_error) : outer_(std::exchange(scope_error, &logged_error)) {}

UcxScope::~UcxScope() { scope_error = outer_; }

void check_ucx(ucs_status_t status, const char* function) {
  if (status == UCS_OK) return;
  const std::string logged = scope_error != nullptr ? *scope_error : "";
  const std::optional<uint64_t> limit = locked_memory_limit();
  throw Error(status == UCS_ERR_NO_MEMORY ? Code::out_of_memory : Code::system,
              fmt::format("{}: {}. {}{}", function, ucx().ucs_status_string(status),
                          limit ? advice_on_locked_memory(*limit) + ". " : "",
                          logged.empty() ? "UCX_LOG_LEVEL=diag shows why" : "UCX says: " + logged));
}

void require_room_for_ucx() {
  constexpr size_t kBytes = 24 << 20;
  std::array<Fd, 12> descriptors;
  for (Fd& descriptor : descriptors) {
    descriptor = Fd(eventfd(0, EFD_CLOEXEC));
    if (!descriptor) throw shortage_error();
  }
  if (caught([] { Mapping(Fd(), kBytes); })) throw shortage_error(ENOMEM);
  // UCX 1.13 pins 38 MiB for a worker on soft-RoCE.
  require_room_to_pin(std::ranges::count(active_rdma_ports(), ',') * (40 << 20));
}

void require_room_to_pin(uint64_t bytes) {
  // UCX's pools grow by up to 38 MiB at a time, in calls that cannot fail.
  constexpr uint64_t kForPools = 48 << 20;
  const std::optional<uint64_t> limit = locked_memory_limit();
  if (limit && pinned_bytes() + bytes + kForPools > *limit) {
    throw Error(Code::out_of_memory,
                fmt::format("UCX needs {} more. {}", format_size(bytes + kForPools),
                            advice_on_locked_memory(*limit)));
  }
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
