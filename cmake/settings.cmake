# How our own targets are compiled. Dependencies and users see none of this.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

function(unisono_configure target)
  # A fused multiply-add rounds once, not twice, and would change the bits.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wpedantic -Wshadow -ffp-contract=off $<$<BOOL:${UNISONO_WERROR}>:-Werror>
    ${UNISONO_COMPILER_WORKAROUNDS})
  if(UNISONO_SANITIZE)
    # The only fences that TSan cannot follow order a doorbell, which guards no data.
    target_compile_options(${target} PRIVATE
      -fsanitize=${UNISONO_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer
      $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
    target_link_options(${target} PRIVATE -fsanitize=${UNISONO_SANITIZE})
    # The kernels are one source for all instruction sets, and each set takes a minute to instrument.
    target_compile_definitions(${target} PRIVATE "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3|HWY_AVX3_DL)")
  endif()
endfunction()

function(unisono_add_executable target)
  add_executable(${target} ${ARGN})
  unisono_configure(${target})
endfunction()
