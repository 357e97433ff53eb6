#include "support/conformance.hpp"

namespace unisono::test::conformance {

void all_forms(const Check& check, size_t count) {
  for (const Collective collective : all_collectives()) {
    for (const int form : {0, 1, 2, 3}) {
      if (form >= 2 && !shape_of(collective).uneven()) continue;
      check({.collective = collective,
             .count = count,
             .in_place = form % 2 == 1,
             .uneven = form >= 2,
             .seed = (count * 4) + form});
    }
  }
}

void small_calls(const Check& check) {
  for (const size_t count : {0, 1, 2, 8, 9, 67, 1500}) all_forms(check, count);
}

void several_chunks(const Check& check, size_t stage_bytes, int ranks) {
  const size_t stage = stage_bytes / sizeof(float);
  for (const Collective collective : all_collectives()) {
    const size_t chunk = shape_of(collective).in.per_rank ? stage / ranks : stage;
    check({.collective = collective, .count = chunk, .seed = 1});
    check({.collective = collective,
           .count = (2 * chunk) + 3,
           .in_place = true,
           .uneven = true,
           .seed = 2});
  }
}

void every_dtype_and_op(const Check& check) {
  uint64_t seed = 0;
  for (const DType dtype : reference::all_dtypes()) {
    for (const Op op : reference::all_ops()) {
      if (!is_supported(dtype, op)) continue;
      for (const Collective collective :
           {Collective::all_reduce, Collective::reduce, Collective::reduce_scatter}) {
        ++seed;
        check({.collective = collective,
               .count = seed % 4 == 0 ? 2U : 37U,
               .dtype = dtype,
               .op = op,
               .hostile = seed % 5 == 0,
               .seed = seed});
      }
    }
    check({.collective = Collective::all_to_all, .count = 5, .dtype = dtype, .hostile = true});
  }
}

void odd_counts_and_offsets(const Check& check) {
  for (size_t count = 1; count <= 67; ++count) {
    check({.count = count, .dtype = DType::bf16, .op = Op::avg, .seed = count});
    check({.collective = Collective::reduce_scatter, .count = count, .op = Op::avg, .seed = count});
    check(
        {.collective = Collective::all_gather, .count = count, .dtype = DType::u8, .seed = count});
  }
}

Check on_host(Communicator& comm, Executor executor) {
  return [&comm, executor](const Scenario& scenario) { test::check(comm, scenario, executor); };
}

}  // namespace unisono::test::conformance
