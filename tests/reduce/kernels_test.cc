// Every SIMD target that this machine can run, against the scalar reference.
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <unisono/narrow_float.hpp>

#include "reduce/reduce.hpp"
#include "reference/reference.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace unisono::test {
namespace {

using internal::Caching;
using reference::Data;

template <class T>
Data data_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

// Each array gets a different misalignment, and the outputs get guard bytes.
std::vector<Data> run_kernels(DType dtype, Op op, const std::vector<Data>& inputs,
                              size_t outputs = 1, Caching caching = Caching::cached,
                              size_t skew = 0) {
  const size_t bytes = inputs[0].size();
  std::vector<Data> memory(inputs.size() + outputs, Data(bytes + 128, std::byte{0xa5}));
  const auto start = [&](size_t i) { return &memory[i][32 + (i * skew % 33)]; };
  std::vector<const std::byte*> sources;
  std::vector<internal::Destination> destinations;
  for (size_t i = 0; i < memory.size(); ++i) {
    if (i >= inputs.size()) {
      destinations.push_back({start(i), caching});
      continue;
    }
    std::ranges::copy(inputs[i], start(i));
    sources.push_back(start(i));
  }
  internal::reduce(dtype, op, sources, destinations, bytes / size_of(dtype));
  std::vector<Data> results;
  for (size_t i = inputs.size(); i < memory.size(); ++i) {
    results.emplace_back(start(i), start(i) + bytes);
    std::fill_n(start(i), bytes, std::byte{0xa5});
    EXPECT_TRUE(memory[i] == Data(bytes + 128, std::byte{0xa5})) << "a guard byte was written";
  }
  return results;
}

void expect_reference(DType dtype, Op op, const std::vector<Data>& inputs, size_t outputs = 1,
                      Caching caching = Caching::cached, size_t skew = 0) {
  const Data wanted = reference::reduce(dtype, op, inputs);
  for (const Data& result : run_kernels(dtype, op, inputs, outputs, caching, skew)) {
    ASSERT_EQ(reference::count_differences(dtype, result, wanted), 0U)
        << to_string(op) << " of " << inputs.size() << " x " << wanted.size() << " B of "
        << to_string(dtype);
  }
}

std::vector<Data> make_inputs(DType dtype, size_t sources, size_t count, bool hostile) {
  std::vector<Data> inputs;
  inputs.reserve(sources);
  for (size_t i = 0; i < sources; ++i) {
    inputs.push_back((hostile ? reference::hostile_values : reference::random_values)(
        dtype, count, (count << 8) + i));
  }
  return inputs;
}

template <class Body>
void for_each_pair(const Body& body) {
  for (const DType dtype : reference::all_dtypes()) {
    for (const Op op : reference::all_ops()) {
      if (is_supported(dtype, op)) body(dtype, op);
    }
  }
}

// Each value is repeated, so that it meets both the vector loop and the tail.
template <class T>
void expect_result(Op op, const std::vector<T>& values, T wanted) {
  constexpr size_t kCount = 67;
  std::vector<Data> inputs;
  inputs.reserve(values.size());
  for (const T value : values) inputs.push_back(data_of(std::vector(kCount, value)));
  EXPECT_EQ(reference::count_differences(dtype_of<T>, run_kernels(dtype_of<T>, op, inputs)[0],
                                         data_of(std::vector(kCount, wanted))),
            0U)
      << to_string(op) << " on " << to_string(dtype_of<T>);
}

class Kernels : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    hwy::GetChosenTarget().Update(GetParam());
    ASSERT_EQ(internal::simd_target(), hwy::TargetName(GetParam()));
  }
  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  }
};

INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

TEST_P(Kernels, MatchTheReferenceForAnyNumberOfSources) {
  for_each_pair([](DType dtype, Op op) {
    for (const size_t sources : {1, 2, 3, 4, 5, 8, 13, 16, 17, 70}) {
      expect_reference(dtype, op, make_inputs(dtype, sources, 131, false), 1 + (sources % 3));
      expect_reference(dtype, op, make_inputs(dtype, sources, 131, true), 1, Caching::cached, 1);
    }
  });
}

TEST_P(Kernels, HandleEveryTail) {
  for_each_pair([](DType dtype, Op op) {
    for (size_t count = 1; count <= 67; ++count) {
      expect_reference(dtype, op, make_inputs(dtype, 2, count, true), 2, Caching::cached, count);
    }
  });
}

TEST_P(Kernels, StreamToAnyAlignment) {
  for_each_pair([](DType dtype, Op op) {
    const size_t count = (4500 / size_of(dtype)) + 1;
    for (const size_t skew : {0, 1, 4}) {
      expect_reference(dtype, op, make_inputs(dtype, 2 + skew, count, false), 2, Caching::streamed,
                       skew);
    }
  });
  const Data source = reference::random_values(DType::u8, 400, 1);
  for (size_t bytes = 0; bytes < 300; bytes += 7) {
    Data target(500);
    Data wanted(500);
    std::memcpy(&wanted[bytes % 64], &source[3], bytes);
    internal::copy({&source[3], bytes}, &target[bytes % 64], Caching::streamed);
    EXPECT_TRUE(target == wanted) << bytes;
  }
}

TEST_P(Kernels, ConvertEveryNarrowValue) {
  std::vector<uint16_t> all(1 << 16);
  for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<uint16_t>(i);
  for (const Op op : {Op::sum, Op::prod, Op::avg, Op::min, Op::max}) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      expect_reference(dtype, op, {data_of(all), reference::hostile_values(dtype, all.size(), 7)});
    }
    std::vector<uint8_t> low(all.begin(), all.end());
    std::vector<uint8_t> high = low;
    std::ranges::sort(high);
    for (const DType dtype : {DType::f8e4m3fn, DType::f8e5m2}) {
      expect_reference(dtype, op, {data_of(low), data_of(high)});
    }
  }
}

TEST_P(Kernels, GiveTheContractsValues) {
  const float nan = std::nanf("");
  expect_result<float>(Op::sum, {1e8F, 1, -1e8F}, 0);
  expect_result<float>(Op::sum, {1e8F, 1, -1e8F, 1, 1}, 1);  // left to right it would be 2
  expect_result<float>(Op::min, {0.0F, -0.0F}, -0.0F);
  expect_result<float>(Op::max, {-0.0F, 0.0F}, 0.0F);
  expect_result<float>(Op::max, {1, nan, 2}, nan);
  expect_result<float>(Op::avg, {1, 2, 2}, 5.0F / 3);
  expect_result<int8_t>(Op::sum, {127, 1}, -128);
  expect_result<int64_t>(Op::prod, {INT64_MAX, 2}, -2);
  expect_result<std::complex<float>>(Op::prod, {{1, 2}, {3, 4}}, {-5, 10});
  // With a fused multiply-add, the real part would be -2^-24 or 2^-24.
  const float near_one = 1 + 0x1p-12F;
  expect_result<std::complex<float>>(Op::prod, {{near_one, near_one}, {near_one, near_one}},
                                     {0, 2 + 0x1p-10F});

  expect_result<bf16>(Op::sum, {{bf16(256), bf16(1), bf16(1)}}, bf16(258));
  expect_result<bf16>(Op::sum, {{bf16(256), bf16(1)}}, bf16(256));  // ties go to even
  expect_result<bf16>(Op::sum, {{bf16(256), bf16(3)}}, bf16(260));
  expect_result<f16>(Op::sum, {{f16(65504), f16(16)}}, std::bit_cast<f16>(uint16_t{0x7c00}));
  expect_result<f16>(Op::avg, {{f16(65504), f16(65504)}}, f16(65504));
  expect_result<f8e4m3fn>(Op::sum, {{f8e4m3fn(448), f8e4m3fn(16)}},
                          std::bit_cast<f8e4m3fn>(uint8_t{0x7e}));
  expect_result<f8e4m3fn>(Op::sum, {{f8e4m3fn(448), f8e4m3fn(18)}},
                          std::bit_cast<f8e4m3fn>(uint8_t{0x7f}));
  expect_result<f8e5m2>(Op::sum, {{f8e5m2(57344), f8e5m2(4096)}},
                        std::bit_cast<f8e5m2>(uint8_t{0x7c}));
}

TEST_P(Kernels, IgnoreAndKeepTheCallersFloatMode) {
  const std::vector<Data> inputs = make_inputs(DType::f32, 3, 4000, true);
  const Data wanted = reference::reduce(DType::f32, Op::avg, inputs);
  std::fenv_t normal;
  std::fegetenv(&normal);
  std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);  // flush subnormal results and inputs to zero
#endif
  const Data result = run_kernels(DType::f32, Op::avg, inputs)[0];
  const volatile float tiny = 0x1p-30F;
  const volatile float rounded = 1 + tiny;
  std::fesetenv(&normal);
  EXPECT_EQ(reference::count_differences(DType::f32, result, wanted), 0U);
  EXPECT_GT(rounded, 1);
}

}  // namespace
}  // namespace unisono::test
