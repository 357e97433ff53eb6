// Parsing the values that users type, and formatting lists of ranks.
#include "core/text.hpp"

#include "core/errors.hpp"
#include "names.hpp"
#include "support/group.hpp"

namespace unisono::test {
namespace {

using namespace internal;

TEST(Text, Sizes) {
  for (const char* text :
       {"64M", "64MiB", "64mb", " 64 m ", "65536k", "0.0625G", "67108864", "67108864B"}) {
    EXPECT_EQ(parse_size("size", text), 64U << 20) << text;
  }
  for (const char* text : {"", "M", "-1", "64X", "1.2.3", "1e9", "99999999999T", "6 4"}) {
    EXPECT_FAILS(parse_size("--size", text), Code::invalid_argument, {}, {"--size", text, "64MiB"});
  }
}

TEST(Text, Durations) {
  for (const char* text : {"30s", "30", "30000ms", "0.5min", "30 Seconds"}) {
    EXPECT_EQ(parse_duration("time", text), 30s) << text;
  }
  for (const char* text : {"", "soon", "-5s", "5 days"}) {
    EXPECT_FAILS(parse_duration("--time", text), Code::invalid_argument, {},
                 {"--time", text, "500ms"});
  }
}

TEST(Text, Names) {
  for (const char* text : {"f32", "float32", "F32", "float"})
    EXPECT_EQ(tools::parse_dtype("", text), DType::f32);
  for (const char* text : {"BF16", "bfloat16"})
    EXPECT_EQ(tools::parse_dtype("", text), DType::bf16);
  EXPECT_EQ(tools::parse_dtype("", "float8_e4m3fn"), DType::f8e4m3fn);
  EXPECT_EQ(tools::parse_op("", "Bit-Xor"), Op::bit_xor);
  EXPECT_EQ(tools::parse_algorithm("", "two_shot"), Algorithm::two_shot);
  EXPECT_FAILS(tools::parse_dtype("--dtype", "f31"), Code::invalid_argument, {},
               {"--dtype: 'f31'", "bf16, f32"});
}

TEST(Text, Ranks) {
  EXPECT_EQ(name_ranks(std::vector{2}), "rank 2");
  EXPECT_EQ(name_ranks(std::vector{0, 1, 3}), "ranks 0, 1 and 3");
  EXPECT_EQ(name_ranks(std::vector{0, 1, 2, 3, 4, 9}), "ranks 0 to 4 and 9");
}

}  // namespace
}  // namespace unisono::test
