// Replaces the UCX transport in a build without UCX. Opening a transport throws `unsupported`.
#include "multihost/transport/transport.hpp"

namespace unisono::internal {

std::string Transport::library_version() {
  throw Error(Code::unsupported,
              "this Unisono was built without UCX, which joins hosts: " UNISONO_WHY_NO_UCX);
}

std::unique_ptr<Transport> Transport::open(const Interface& /*interface*/, int /*rank*/) {
  library_version();
  return nullptr;
}

}  // namespace unisono::internal
