// The log handler, and the replacements for the C library's functions. None of them may throw.
#include "multihost/transport/ucx_hooks.hpp"

#include <fcntl.h>
#include <ifaddrs.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <ucs/debug/log_def.h>
#include <ucs/type/status.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>

#include "multihost/transport/spares.hpp"
#include "os/imports.hpp"
#include "os/shared_by_id.hpp"

namespace unisono::internal {

namespace {

thread_local UcxMonitor* scope_monitor = nullptr;
std::atomic<bool> keeps_ucx_log{false};

// UCX accepts connections on a thread of its own, so a listener's worker is found by descriptor.
struct UcxListeners {
  std::mutex mutex;
  std::map<int, std::weak_ptr<UcxMonitor>> owners;
};

std::shared_ptr<UcxMonitor> owner_of_listener(int socket) {
  auto& listeners = per_process<UcxListeners>();
  const std::scoped_lock lock(listeners.mutex);
  const auto found = listeners.owners.find(socket);
  return found == listeners.owners.end() ? nullptr : found->second.lock();
}

// Calls `open`, which returns a descriptor or -1. On a shortage, records it and draws on the
// spares.
int open_with_spares(UcxMonitor* monitor, size_t keep, FunctionRef<int()> open) {
  while (true) {
    const int descriptor = open();
    const int number = errno;
    if (descriptor >= 0 || monitor == nullptr || !is_shortage(number)) return descriptor;
    monitor->note_shortage(number);
    if (monitor->spares().release(keep)) continue;
    errno = number;
    return -1;
  }
}

// The last spare is kept for Spares::replace().
int hooked_socket(int family, int type, int protocol) noexcept {
  return open_with_spares(scope_monitor, 1, [&] { return socket(family, type, protocol); });
}

int hooked_listen(int socket, int backlog) noexcept {
  caught([&] {
    auto& listeners = per_process<UcxListeners>();
    const std::scoped_lock lock(listeners.mutex);
    listeners.owners.erase(socket);
    if (scope_monitor == nullptr) return;
    listeners.owners[socket] = scope_monitor->weak_from_this();
    scope_monitor->note_listener();
  });
  return listen(socket, backlog);
}

int hooked_accept(int socket, sockaddr* address, socklen_t* length) noexcept {
  const auto take = [&] { return accept(socket, address, length); };
  const int accepted = take();
  const int number = errno;
  if (accepted >= 0 || !is_shortage(number)) return accepted;
  std::shared_ptr<UcxMonitor> monitor;
  caught([&] { monitor = owner_of_listener(socket); });
  errno = number;
  if (!monitor) return -1;

  // accept() reports a shortage even if no client is waiting, which is harmless.
  pollfd listener{.fd = socket, .events = POLLIN, .revents = 0};
  if (poll(&listener, 1, 0) > 0) {
    // Clients must not take the spares with which this rank will report the shortage.
    constexpr size_t kKept = 6;
    if (const int client = open_with_spares(monitor.get(), kKept, take); client >= 0) return client;
    // The waiting client would keep UCX's thread spinning.
    if (is_shortage(errno)) monitor->spares().replace(socket);
  }
  errno = EAGAIN;
  return -1;
}

// Shows the chosen address as the only one of its family on its device, and without an alias label.
int hooked_getifaddrs(ifaddrs** first) noexcept {
  const int status = getifaddrs(first);
  if (status != 0 || scope_monitor == nullptr) return status;
  const Interface& chosen = scope_monitor->interface();
  caught([&] {
    for (ifaddrs* next = *first; next != nullptr; next = next->ifa_next) {
      const std::optional<Interface> listed = Interface::of(*next);
      if (!listed || listed->name != chosen.name || listed->is_ipv6() != chosen.is_ipv6()) continue;
      if (listed->ip != chosen.ip) {
        next->ifa_addr->sa_family = AF_UNSPEC;
      } else if (char* label = std::strchr(next->ifa_name, ':')) {
        *label = '\0';
      }
    }
  });
  return 0;
}

// UCX's allocators for the chunks of its pools, by the library that calls each.
enum PoolUser : size_t { kUcp, kUct };
constexpr std::array kPoolAllocators{"ucs_mpool_hugetlb_malloc", "ucs_mpool_chunk_malloc"};
std::array<ucs_status_t (*)(void*, size_t*, void**), 2> pool_allocators{};

// A pool grows by up to tens of MiB at a time, but makes do with a chunk that fits the spare
// memory.
template <PoolUser kUser>
ucs_status_t hooked_grow_pool(void* pool, size_t* bytes, void** chunk) noexcept {
  constexpr size_t kSmallChunk = 2 << 20;
  const size_t wanted = *bytes;
  const ucs_status_t status = pool_allocators[kUser](pool, bytes, chunk);
  if (status == UCS_OK || scope_monitor == nullptr) return status;
  scope_monitor->note_shortage(ENOMEM);
  *bytes = std::min(wanted, kSmallChunk);
  return pool_allocators[kUser](pool, bytes, chunk);
}

// By default UCX logs to the program's stdout, for example on each lost peer, which Unisono reports
// anyway.
[[gnu::format(printf, 6, 0)]] ucs_log_func_rc_t on_ucx_log(
    const char* /*file*/, unsigned /*line*/, const char* /*function*/, ucs_log_level_t level,
    const ucs_log_component_config_t* /*component*/, const char* format,
    va_list arguments) noexcept {
  if (scope_monitor == nullptr || level == UCS_LOG_LEVEL_FATAL) return UCS_LOG_FUNC_RC_CONTINUE;
  if (level == UCS_LOG_LEVEL_ERROR) {
    const int number = errno;
    std::array<char, 400> line{};
    std::vsnprintf(line.data(), line.size(), format, arguments);
    // Many failed allocations and registrations show only in the log.
    for (const char* phrase : {"ailed to allocate", "Out of memory", "Cannot allocate memory"}) {
      if (std::strstr(line.data(), phrase) != nullptr) scope_monitor->note_shortage(ENOMEM);
    }
    caught([&] { scope_monitor->note_error(line.data()); });
    errno = number;
  }
  return keeps_ucx_log ? UCS_LOG_FUNC_RC_CONTINUE : UCS_LOG_FUNC_RC_STOP;
}

}  // namespace

UcxMonitor::UcxMonitor(Interface interface)
    : interface_(std::move(interface)), spares_(Spares::refilled()) {
  spares_->reserve_memory();
}

void UcxMonitor::note_shortage(int number) noexcept {
  if (number == ENOMEM) spares_->release_memory();
  int none = 0;
  shortage_.compare_exchange_strong(none, number);
}

bool UcxMonitor::make_room() {
  const Fd probe(open_with_spares(this, 1, [] { return eventfd(0, EFD_CLOEXEC); }));
  return is_short();
}

Error UcxMonitor::shortage() const {
  const std::string logged = logged_error();
  Error error = shortage_error(shortage_);
  if (logged.empty()) return error;
  return {error.code(), fmt::format("{}. UCX says: {}", error.what(), logged)};
}

void UcxMonitor::note_error(std::string_view line) {
  const std::scoped_lock lock(mutex_);
  if (logged_error_.empty()) logged_error_ = line;
}

std::string UcxMonitor::logged_error() const {
  const std::scoped_lock lock(mutex_);
  return logged_error_;
}

void UcxMonitor::clear() {
  const std::scoped_lock lock(mutex_);
  logged_error_.clear();
  shortage_ = 0;
}

UcxScope::UcxScope(UcxMonitor& monitor) : outer_(std::exchange(scope_monitor, &monitor)) {}

UcxScope::~UcxScope() { scope_monitor = outer_; }

UcxMonitor* UcxScope::current() { return scope_monitor; }

bool install_ucx_hooks(const Library& library, bool keep_log) {
  keeps_ucx_log = keep_log;
  decltype(&ucs_log_push_handler) push_handler = nullptr;
  library.find(push_handler, "ucs_log_push_handler");
  push_handler(on_ucx_log);

  // Each of UCX's libraries is found by a function that it defines.
  const auto redirect = [&](const char* defined, const char* imported, auto* replacement) {
    const void* inside = nullptr;
    library.find(inside, defined);
    return redirect_import(inside, imported, reinterpret_cast<const void*>(replacement));
  };
  for (const PoolUser user : {kUcp, kUct})
    library.find(pool_allocators[user], kPoolAllocators[user]);
  redirect("ucp_cleanup", kPoolAllocators[kUcp], hooked_grow_pool<kUcp>);
  redirect("uct_md_open", kPoolAllocators[kUct], hooked_grow_pool<kUct>);
  const char* const in_ucs = "ucs_status_string";
  return redirect(in_ucs, "socket", hooked_socket) && redirect(in_ucs, "listen", hooked_listen) &&
         redirect(in_ucs, "accept", hooked_accept) &&
         redirect(in_ucs, "getifaddrs", hooked_getifaddrs);
}

}  // namespace unisono::internal
