// Replaces the UCX transport in a build without UCX. Opening it throws `unsupported`.
#include "multihost/transport/transport.hpp"

namespace unisono::internal {

std::string ucx_name() {
  throw Error(Code::unsupported,
              "this Unisono was built without UCX, which RDMA needs: " UNISONO_WHY_NO_UCX);
}

std::unique_ptr<Transport> open_ucx_transport(std::unique_ptr<Transport> /*tcp*/,
                                              const Interface& /*interface*/, Contact& /*own*/,
                                              int /*rank*/) {
  ucx_name();
  return nullptr;
}

}  // namespace unisono::internal
