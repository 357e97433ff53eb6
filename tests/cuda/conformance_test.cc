// The conformance suite, on each GPU backend.
#include "support/conformance.hpp"

#include "backends.hpp"
#include "cuda/nvshmem/runtime.hpp"

namespace unisono::test {
namespace {

// Whether the backend supports the scenario, according to the table in docs/gpu.md.
bool offers(const std::string& backend, const Scenario& scenario) {
  using enum DType;
  const DType dtype = scenario.dtype;
  const Op op = scenario.op;
  const internal::Shape& shape = shape_of(scenario.collective);
  if (backend == "nvshmem" && scenario.uneven && shape.rooted() && shape.uneven()) return false;
  if (!shape.reduces) return true;
  if (dtype >= c64 && op == Op::prod) return false;
  if (backend == "nvshmem") return op != Op::avg && dtype != f8e4m3fn && dtype != f8e5m2;
  if (dtype == boolean) return op != Op::bit_xor;
  return op <= Op::avg && dtype != i16 && dtype != u16;
}

class GpuConformance : public testing::TestWithParam<GpuGroup> {
 protected:
  static void run(const std::function<void(const conformance::Check&)>& body) {
    if (GetParam().backend != "cuda") {
      REQUIRE_MACHINE_FOR(GetParam());
    }
    GpuGroup group = GetParam();
    // Under a sanitizer, interpreting one large call takes minutes.
    if (is_simulated()) group.options.timeout = group.options.warn_after = 9min;
    run_on_gpus(group, [&](const GpuRank& own) {
      body([&](Scenario scenario) {
        if (!offers(GetParam().backend, scenario)) return;
        const bool suits_kernels = scenario.collective == Collective::all_gather ||
                                   (shape_of(scenario.collective).reduces &&
                                    cuda::is_supported(own.gpu.size, scenario.dtype, scenario.op,
                                                       cuda::Strategy::one_shot));
        if (!is_simulated() && !suits_kernels &&
            own.comm.to_string().find("without NCCL") != std::string::npos)
          return;
        // NCCL and NVSHMEM reduce booleans as plain bytes, which must therefore be 0 or 1.
        scenario.hostile &= scenario.dtype != DType::boolean;
        // Of the vendors' reductions, only NCCL's double adds in the reference's order. The others
        // need values that give the same result in any order.
        scenario.exact = !is_simulated() || GetParam().backend == "nvshmem";
        if (scenario.exact && shape_of(scenario.collective).reduces &&
            (scenario.op == Op::avg ||
             (size_of(scenario.dtype) == 1 && scenario.dtype > DType::u64)))
          return;
        own.check(scenario);
      });
    });
  }
};

INSTANTIATE_TEST_SUITE_P(, GpuConformance,
                         testing::Values(GpuGroup{"cuda", 1}, GpuGroup{"cuda", 2},
                                         GpuGroup{"cuda", 3, Placement::threads},
                                         GpuGroup{"cuda", 5, Placement::mixed}, GpuGroup{"nccl", 1},
                                         GpuGroup{"nccl", 2, Placement::threads},
                                         GpuGroup{"nccl", 3}, GpuGroup{"nccl", 8, Placement::mixed},
                                         GpuGroup{"nvshmem", 1}, GpuGroup{"nvshmem", 2},
                                         GpuGroup{"nvshmem", 5}),
                         testing::PrintToStringParamName());

TEST_P(GpuConformance, SmallCalls) { run(conformance::small_calls); }
TEST_P(GpuConformance, EveryDTypeAndOp) { run(conformance::every_dtype_and_op); }
TEST_P(GpuConformance, OddCountsAndOffsets) { run(conformance::odd_counts_and_offsets); }

TEST_P(GpuConformance, CallsOfSeveralChunks) {
  run([](const conformance::Check& check) {
    conformance::several_chunks(check, internal::nvshmem::kStageBytes, GetParam().ranks);
  });
}

}  // namespace
}  // namespace unisono::test
