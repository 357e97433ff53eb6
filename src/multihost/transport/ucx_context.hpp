// Loads UCX at run time, and shares its contexts within the process.
#pragma once

#include <ucp/api/ucp.h>

#include <memory>

#include "net/interface.hpp"

// clang-format off
#define UNISONO_UCX_FUNCTIONS(X) \
  X(ucp_get_version) X(ucs_status_string) X(ucp_config_read) X(ucp_config_modify) \
  X(ucp_config_release) X(ucp_init_version) X(ucp_cleanup) X(ucp_worker_create) \
  X(ucp_worker_destroy) X(ucp_worker_get_address) X(ucp_worker_release_address) \
  X(ucp_tag_probe_nb) X(ucp_worker_progress) X(ucp_worker_get_efd) X(ucp_worker_arm) \
  X(ucp_ep_create) X(ucp_ep_close_nbx) X(ucp_mem_map) X(ucp_mem_unmap) X(ucp_tag_send_nbx) \
  X(ucp_tag_recv_nbx) X(ucp_tag_msg_recv_nbx) X(ucp_request_check_status) X(ucp_request_cancel) \
  X(ucp_request_free) X(ucp_worker_flush_nbx)
// clang-format on

// Calls a function of UCX, and throws `out_of_memory` or `system` if it fails.
#define UNISONO_UCX(function, ...) \
  ::unisono::internal::check_ucx(::unisono::internal::ucx().function(__VA_ARGS__), #function)

namespace unisono::internal {

struct Ucx {
#define UNISONO_MEMBER(function) \
  decltype(&::function) function;  // NOLINT(bugprone-macro-parentheses)
  UNISONO_UCX_FUNCTIONS(UNISONO_MEMBER)
#undef UNISONO_MEMBER
  unsigned major;
  unsigned minor;
  void (*fill_options)();  // ucs_config_parser_fill_opts, whose type depends on the version
};

// Marks the calls to UCX that this thread makes for Unisono. UCX gives the reason for a failure
// only in its log, which by default goes to the program's stdout. Within a scope, the log's first
// error goes to `logged_error` instead. UCX is as it was for any other user in the process.
class UcxScope {
 public:
  explicit UcxScope(std::string& logged_error);
  UcxScope(const UcxScope&) = delete;
  UcxScope& operator=(const UcxScope&) = delete;
  ~UcxScope();

 private:
  std::string* outer_;
};

// Loads UCX at first use. Throws `unsupported` if that fails, and tries again at the next call.
const Ucx& ucx();

void check_ucx(ucs_status_t status, const char* function);

// Throws unless the process has the descriptors and memory that one more worker needs. If UCX runs
// out while it starts, it skips devices and ucx.conf without an error, or aborts.
void require_room_for_ucx();

// Throws unless `ulimit -l` leaves room for `bytes`, and for UCX's own pools. If UCX cannot pin
// more for a pool, it tries for ever, and never returns.
void require_room_to_pin(uint64_t bytes);

// The process's context for the RDMA devices. It uses TCP, on `interface`, only if the site's
// settings say so. Call it inside a UcxScope.
std::shared_ptr<ucp_context> context_for(const Interface& interface);

}  // namespace unisono::internal
