// Probes for shared memory and Unix sockets, and allocates page-aligned host memory.
#include "host/platform.hpp"

#include <unistd.h>

#include <cstdlib>

#include <fmt/format.h>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "net/unix_socket.hpp"
#include "os/container.hpp"

namespace unisono::internal {

// Groups of threads always work. Groups of processes need a memfd and a Unix socket, which a
// sandbox may deny.
std::string probe_host() {
  const auto obstacle = caught([] {
    create_memfd(0);
    listen_at(random_token());
  });
  return obstacle ? fmt::format("threads only ({})", obstacle->what())
                  : "threads, and processes through shared memory";
}

std::shared_ptr<void> allocate_on_host(size_t bytes, int /*device*/) {
  require_memory(bytes);
  void* data = nullptr;
  if (bytes > PTRDIFF_MAX || posix_memalign(&data, getpagesize(), bytes) != 0) {
    throw Error(Code::out_of_memory, fmt::format("cannot allocate {}", format_size(bytes)));
  }
  return {data, [](void* memory) { std::free(memory); }};
}

}  // namespace unisono::internal
