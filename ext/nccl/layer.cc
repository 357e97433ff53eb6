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

ncclResult_t abort(ncclComm_t comm) {
  const std::shared_ptr<Companion> companion = Companion::of(comm);
  return companion ? companion->abort() : UNISONO_REAL(ncclCommAbort, comm);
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
                       guarded<get_async_error>, last_error,           guarded<enqueue>,
                       guarded<destroy_op>,      guarded<start_group>, guarded<end_group>};

}  // namespace
}  // namespace unisono::nccl

const unisono::nccl::Layer* unisono_open_nccl_layer(unisono::nccl::Dlsym dlsym) {
  return unisono::nccl::load_real(dlsym) ? &unisono::nccl::kLayer : nullptr;
}
