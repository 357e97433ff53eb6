// Puts the layer's functions together.
#include "calls.hpp"
#include "companion.hpp"
#include "creation.hpp"

namespace unisono::nccl {
namespace {

ncclResult_t destroy(ncclComm_t comm) {
  const std::shared_ptr<Companion> companion = Companion::of(comm);
  return companion ? companion->destroy() : UNISONO_REAL(ncclCommDestroy, comm);
}

// The result must outlive NCCL's own call, which ends the kernels that its destructor waits for.
std::pair<std::shared_ptr<Companion>, std::shared_ptr<Communicator>> stop_calls(ncclComm_t comm) {
  const std::shared_ptr<Companion> companion = Companion::of(comm);
  return {companion, companion ? companion->stop() : nullptr};
}

ncclResult_t abort(ncclComm_t comm) {
  const auto stopped = stop_calls(comm);
  return UNISONO_REAL(ncclCommAbort, comm);
}

ncclResult_t revoke(ncclComm_t comm, int flags) {
  const auto stopped = stop_calls(comm);
  return UNISONO_REAL(ncclCommRevoke, comm, flags);
}

ncclResult_t shrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* child,
                    ncclConfig_t* config, int flags) {
  const auto stopped = stop_calls((flags & NCCL_SHRINK_ABORT) != 0 ? comm : nullptr);
  return UNISONO_REAL(ncclCommShrink, comm, excluded, count, child, config, flags);
}

ncclResult_t finalize(ncclComm_t comm) {
  const std::shared_ptr<Companion> companion = Companion::of(comm);
  return companion ? companion->finalize() : UNISONO_REAL(ncclCommFinalize, comm);
}

ncclResult_t get_async_error(ncclComm_t comm, ncclResult_t* state) {
  const std::shared_ptr<Companion> companion = Companion::of(comm);
  if (!companion || state == nullptr) return UNISONO_REAL(ncclCommGetAsyncError, comm, state);
  return *state = companion->async_error(), ncclSuccess;
}

// No exception may reach a program in C.
template <auto kFunction>
constexpr auto guarded = []<class... Arguments>(ncclResult_t (* /*typed*/)(Arguments...)) {
  return +[](Arguments... arguments) {
    try {
      return kFunction(arguments...);
    } catch (const std::exception& error) {
      return report({Code::system, error.what()});
    }
  };
}(kFunction);

constexpr Layer kLayer{guarded<get_unique_id>,   guarded<init>,        guarded<init_all>,
                       guarded<split>,           guarded<destroy>,     guarded<abort>,
                       guarded<revoke>,          guarded<shrink>,      guarded<finalize>,
                       guarded<get_async_error>, last_error,           guarded<enqueue>,
                       guarded<destroy_op>,      guarded<start_group>, guarded<end_group>};

}  // namespace
}  // namespace unisono::nccl

const unisono::nccl::Layer* unisono_open_nccl_layer(unisono::nccl::Dlsym dlsym) {
  return unisono::nccl::load_real(dlsym) ? &unisono::nccl::kLayer : nullptr;
}
