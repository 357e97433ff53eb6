#include "local/pull.hpp"

#include <sys/uio.h>

#include <array>

namespace unisono::internal {

// In another container, or once its process has died, the pid may be a stranger's. So the same
// system call fetches the identity of whoever it is.
bool pull(const Seat& owner, uint64_t address, Bytes to) {
  Token identity{};
  const std::array<iovec, 2> here{{{identity.data(), identity.size()}, {to.data(), to.size()}}};
  const std::array<iovec, 2> there{{{reinterpret_cast<void*>(owner.process_at), identity.size()},
                                    {reinterpret_cast<void*>(address), to.size()}}};
  const ssize_t length = process_vm_readv(owner.pid, here.data(), 2, there.data(), 2, 0);
  return std::cmp_equal(length, identity.size() + to.size()) && identity == owner.process;
}

}  // namespace unisono::internal
