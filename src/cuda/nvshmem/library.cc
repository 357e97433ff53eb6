// Loads NVSHMEM, and turns its statuses into errors.
#include "cuda/nvshmem/library.hpp"

#include "core/errors.hpp"
#include "os/library.hpp"

namespace unisono::internal::nvshmem {
namespace {

void find_reducers(const Library& file, Functions& functions) {
  using enum DType;
  const std::map<DType, const char*> types = {{i8, "int8"},       {u8, "uint8"},   {i16, "int16"},
                                              {u16, "uint16"},    {i32, "int32"},  {u32, "uint32"},
                                              {i64, "int64"},     {u64, "uint64"}, {f16, "half"},
                                              {bf16, "bfloat16"}, {f32, "float"},  {f64, "double"}};
  const std::map<Op, const char*> ops = {
      {Op::sum, "sum"},     {Op::prod, "prod"}, {Op::min, "min"},    {Op::max, "max"},
      {Op::bit_and, "and"}, {Op::bit_or, "or"}, {Op::bit_xor, "xor"}};
  for (const auto& [dtype, type_name] : types) {
    for (const auto& [op, op_name] : ops) {
      if (!is_supported(dtype, op)) continue;
      const std::string stem = fmt::format("nvshmemx_{}_{}_reduce", type_name, op_name);
      Reducers& reducers = functions.reducers[{dtype, op}];
      file.find(reducers.reduce, (stem + "_on_stream").c_str());
      file.find(reducers.reduce_scatter, (stem + "scatter_on_stream").c_str());
    }
  }
}

Functions load() {
  const Library file("NVSHMEM", "libnvshmem_host.so.3",
                     "Install it, as with: pip install nvidia-nvshmem-cu13", "nvidia/nvshmem/lib");
  Functions functions{};
#define UNISONO_FIND(name) file.find(functions.name, #name)
  UNISONO_FIND(nvshmemx_vendor_get_version_info);
  UNISONO_FIND(nvshmemx_get_uniqueid);
  UNISONO_FIND(nvshmemx_set_attr_uniqueid_args);
  UNISONO_FIND(nvshmemx_hostlib_init_attr);
  UNISONO_FIND(nvshmemx_init_status);
  UNISONO_FIND(nvshmemx_hostlib_finalize);
  UNISONO_FIND(nvshmem_align);
  UNISONO_FIND(nvshmem_free);
  UNISONO_FIND(nvshmem_ptr);
  UNISONO_FIND(nvshmemx_team_get_uniqueid);
  UNISONO_FIND(nvshmemx_team_init);
  UNISONO_FIND(nvshmem_team_destroy);
  UNISONO_FIND(nvshmemx_team_sync_on_stream);
  UNISONO_FIND(nvshmemx_barrier_on_stream);
  UNISONO_FIND(nvshmemx_broadcastmem_on_stream);
  UNISONO_FIND(nvshmemx_fcollectmem_on_stream);
  UNISONO_FIND(nvshmemx_alltoallmem_on_stream);
  UNISONO_FIND(nvshmemx_putmem_on_stream);
  UNISONO_FIND(nvshmemx_putmem_signal_on_stream);
  UNISONO_FIND(nvshmemx_signal_op_on_stream);
  UNISONO_FIND(nvshmemx_getmem_on_stream);
  UNISONO_FIND(nvshmemx_signal_wait_until_on_stream);
  UNISONO_FIND(nvshmemx_quiet_on_stream);
#undef UNISONO_FIND
  find_reducers(file, functions);
  int major = 0;
  int minor = 0;
  int patch = 0;
  functions.nvshmemx_vendor_get_version_info(&major, &minor, &patch);
  functions.title = fmt::format("NVSHMEM {}.{}.{}", major, minor, patch);
  return functions;
}

}  // namespace

const Functions& library() {
  static const Functions functions = load();
  return functions;
}

void check(int status, const char* function) {
  if (status != 0)
    throw Error(Code::system,
                fmt::format("{} gave {}. NVSHMEM_DEBUG=WARN shows why", function, status));
}

}  // namespace unisono::internal::nvshmem
