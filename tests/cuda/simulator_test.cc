// Tests of the PTX interpreter itself: its memory model, with message-passing litmus tests, and its
// arithmetic.
#include <cstring>

#include <fmt/format.h>

#include "gpu.hpp"

namespace unisono::test {
namespace {

// A kernel with the address of some zeroed host memory in %rd1.
std::string kernel_with(const std::string& body) {
  return R"(.version 8.0
.target sm_80
.address_size 64
.visible .entry test(.param .u64 memory) {
  .reg .pred %p<3>; .reg .b16 %rs<3>; .reg .b32 %r<9>; .reg .b64 %rd<9>;
  ld.param.u64 %rd1, [memory];
)" + body +
         "\n}";
}

struct Machine {
  Machine() {
    EXPECT_CUDA(cuMemHostAlloc(&memory, 64, 0));
    std::memset(memory, 0, 64);
  }

  void launch(const Gpu& gpu, const std::string& body, unsigned blocks = 1, unsigned threads = 1) {
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    gpu.synchronize();
    ASSERT_EQ(cuModuleLoadData(&module, kernel_with(body).c_str()), CUDA_SUCCESS) << body;
    EXPECT_CUDA(cuModuleGetFunction(&kernel, module, "test"));
    void* parameter = static_cast<void*>(&memory);
    EXPECT_CUDA(
        cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, gpu.stream, &parameter, nullptr));
  }

  Gpu first{0, 2, 0};
  Gpu second{1, 2, 1};
  void* memory = nullptr;
};

enum class Between { threads, blocks, gpus };

struct Litmus {
  Between between;
  std::string publish;  // sets the flag at %rd1 + 16
  std::string poll;     // loads the flag into %r1
  std::string then;
  bool races;
};

// One thread writes data and publishes a flag. Another polls the flag and reads the data.
[[noreturn]] void pass_message(const Litmus& litmus) {
  const std::string writer = "st.u32 [%rd1], 7;" + litmus.publish + " [%rd1+16], 1; ret;";
  const std::string reader = "poll:" + litmus.poll + " %r1, [%rd1+16];" +
                             "setp.eq.u32 %p1, %r1, 0; @%p1 bra poll;" + litmus.then +
                             "ld.u32 %r2, [%rd1]; ret;";
  {
    Machine machine;
    if (litmus.between == Between::gpus) {
      machine.launch(machine.second, reader);
      machine.launch(machine.first, writer);
    } else {
      const bool blocks = litmus.between == Between::blocks;
      machine.launch(machine.first,
                     fmt::format("mov.u32 %r3, {}; setp.eq.u32 %p2, %r3, 0; @%p2 bra poll; {} {}",
                                 blocks ? "%ctaid.x" : "%tid.x", writer, reader),
                     blocks ? 2 : 1, blocks ? 1 : 2);
    }
  }
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

TEST(Simulator, FindsTheRacesOfPtxsMemoryModelAndNoOthers) {
  REQUIRE_SIMULATOR();
  using enum Between;
  const std::vector<Litmus> table{
      {gpus, "st.release.sys.u32", "ld.acquire.sys.u32", "", false},
      {gpus, "st.relaxed.sys.u32", "ld.acquire.sys.u32", "", true},
      {gpus, "st.release.sys.u32", "ld.relaxed.sys.u32", "", true},
      {gpus, "st.release.gpu.u32", "ld.acquire.sys.u32", "", true},
      {gpus, "st.release.sys.u32", "ld.acquire.gpu.u32", "", true},
      {gpus, "red.release.sys.add.u32", "ld.acquire.sys.u32", "", false},
      {gpus, "fence.acq_rel.sys; st.relaxed.sys.u32", "ld.relaxed.sys.u32", "fence.sc.sys;", false},
      {gpus, "membar.sys; st.volatile.u32", "ld.volatile.u32", "membar.sys;", false},
      {gpus, "membar.gl; st.volatile.u32", "ld.volatile.u32", "membar.sys;", true},
      {gpus, "membar.sys; st.volatile.u32", "ld.volatile.u32", "membar.gl;", true},
      {gpus, "membar.sys; st.u32", "ld.acquire.sys.u32", "", true},
      {blocks, "st.release.gpu.u32", "ld.acquire.gpu.u32", "", false},
      {blocks, "st.release.cta.u32", "ld.acquire.gpu.u32", "", true},
      {threads, "st.release.cta.u32", "ld.acquire.cta.u32", "", false},
      {threads, "st.volatile.u32", "ld.volatile.u32", "", true},
  };
  for (const Litmus& litmus : table) {
    SCOPED_TRACE(litmus.publish + " | " + litmus.poll + ' ' + litmus.then);
    if (litmus.races) {
      EXPECT_DEATH(pass_message(litmus), "data race");
    } else {
      EXPECT_EXIT(pass_message(litmus), testing::ExitedWithCode(0), "");
    }
  }
}

TEST(Simulator, ComputesAsPtxSays) {
  REQUIRE_SIMULATOR();
  const std::vector<std::pair<std::string, uint32_t>> table{
      {"mul.hi.s32 %r1, -2, 3;", 0xffffffff},
      {"mul.hi.u32 %r1, -2, 3;", 2},
      {"mad.wide.s32 %rd2, -2, 3, 1; mov.b64 {%r2, %r1}, %rd2;", 0xffffffff},
      {"div.s32 %r1, -7, 2;", -3U},
      {"rem.s32 %r1, -7, 2;", -1U},
      {"shr.s32 %r1, -8, 40;", -1U},
      {"shl.b32 %r1, 1, 32;", 0},
      {"shf.r.clamp.b32 %r1, 1, 2, 40;", 2},
      {"bfe.s32 %r1, 0xf0, 4, 4;", -1U},
      {"bfi.b32 %r1, 5, 0xff, 4, 4;", 0x5f},
      {"prmt.b32 %r1, 0x80332211, 0x44, 0x4b10;", 0x44ff2211},
      {"popc.b64 %r1, -1;", 64},
      {"abs.s32 %r2, -4; neg.s32 %r1, %r2;", -4U},
      {"cvt.rzi.s32.f32 %r1, 0fC0300000;", -2U},
      {"cvt.rzi.u32.f32 %r1, 0f7F800000;", 0xffffffff},
      {"cvt.rn.bf16.f32 %rs1, 0f3F818000; cvt.u32.u16 %r1, %rs1;", 0x3f82},
      {"fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000},
      {"add.f32 %r1, 0fFFC00001, 0f3F800000;", 0x7fffffff},
      {"min.f32 %r1, 0f00000000, 0f80000000;", 0x80000000},
      {"setp.geu.f32 %p1, 0f7FC00000, 0f00000000; selp.u32 %r1, 1, 0, %p1;", 1},
      {"atom.exch.b32 %r2, [%rd1+8], 5; atom.cas.b32 %r2, [%rd1+8], 5, 6;"
       "atom.add.u32 %r1, [%rd1+8], 0;",
       6},
      {".shared .align 4 .b8 own[8]; st.shared.u32 [own+4], 9; cvta.shared.u64 %rd2, own;"
       "ld.u32 %r1, [%rd2+4];",
       9},
  };
  const Child child([&] {
    Machine machine;
    for (const auto& [code, expected] : table) {
      machine.launch(machine.first, code + "st.u32 [%rd1], %r1;");
      machine.first.synchronize();
      EXPECT_EQ(*static_cast<uint32_t*>(machine.memory), expected) << code;
    }
  });
}

TEST(Simulator, RefusesWhatItDoesNotKnow) {
  REQUIRE_SIMULATOR();
  const Child child([] {
    const Machine machine;
    for (const char* code : {"shfl.sync.idx.b32 %r1, %r2, 0, 31, -1;", "add.sat.s32 %r1, 1, 2;",
                             "mov.u32 %r1, %smid;", "bar.sync 1, 32;", ".local .b8 stack[8];"}) {
      CUmodule module = nullptr;
      EXPECT_EQ(cuModuleLoadData(&module, kernel_with(code).c_str()), CUDA_ERROR_INVALID_PTX)
          << code;
    }
  });
}

TEST(Simulator, CrashesOnABadAddress) {
  REQUIRE_SIMULATOR();
  for (const char* code : {"st.u32 [%rd1+64], 1;", "ld.v2.u32 {%r1, %r2}, [%rd1+4];", "trap;"}) {
    const Child child([&] {
      Machine machine;
      machine.launch(machine.first, code);
      machine.first.synchronize();
      EXPECT_NE(cuStreamQuery(machine.first.stream), CUDA_SUCCESS) << code;
    });
  }
}

}  // namespace
}  // namespace unisono::test
