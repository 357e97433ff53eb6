// Keeps reductions independent of the caller's floating-point mode.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace unisono::internal {

// Sets the default floating-point mode for a scope: round to nearest even, keep subnormals, and
// trap on nothing. The caller's mode may differ. For example, loading a library built with
// -ffast-math switches subnormals off for the whole process.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : callers_(read()) {
    if (differs()) write(kDefault);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (differs()) write(callers_);
  }

 private:
#if defined(__x86_64__)
  using Register = uint32_t;  // MXCSR
  static constexpr Register kDefault = 0x1f80;
  static constexpr Register kStatusBits = 0x3f;
  static Register read() { return _mm_getcsr(); }
  static void write(Register value) { _mm_setcsr(value); }
#elif defined(__aarch64__)
  using Register = uint64_t;  // FPCR
  static constexpr Register kDefault = 0;
  static constexpr Register kStatusBits = 0;
  static Register read() {
    Register value = 0;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void write(Register value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
#error "Unisono runs on x86-64 and AArch64"
#endif

  bool differs() const { return (callers_ & ~kStatusBits) != kDefault; }

  Register callers_;
};

}  // namespace unisono::internal
