# nvcc builds only device code, which the library embeds and hands to the driver. Nothing links CUDA.
# Without a usable nvcc, UNISONO_WHY_NO_CUDA gives the reason and the remedy, which the library repeats to
# a program that asks for a GPU.
set(UNISONO_HAS_CUDA OFF)
set(oldest_cuda 12.8)
if(UNISONO_CUDA)
  find_package(CUDAToolkit QUIET)
endif()
if(NOT UNISONO_CUDA)
  set(UNISONO_WHY_NO_CUDA "UNISONO_CUDA was OFF. Build again with -DUNISONO_CUDA=ON")
elseif(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  set(UNISONO_WHY_NO_CUDA
      "the CUDA toolkit was not found. Build again with nvcc ${oldest_cuda} or later on the PATH")
  message(STATUS "Building without the GPU backends: ${UNISONO_WHY_NO_CUDA}")
elseif(CUDAToolkit_VERSION VERSION_LESS oldest_cuda)
  set(UNISONO_WHY_NO_CUDA "nvcc ${CUDAToolkit_VERSION} was too old. Build again in an empty folder, \
with nvcc ${oldest_cuda} or later on the PATH")
  message(WARNING "Building without the GPU backends: ${UNISONO_WHY_NO_CUDA}")
else()
  # nvcc refuses a host compiler that is newer than it knows.
  execute_process(
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 -E -x cu /dev/null
    RESULT_VARIABLE nvcc_status OUTPUT_QUIET ERROR_VARIABLE nvcc_errors)
  if(NOT nvcc_status EQUAL 0)
    message(FATAL_ERROR
      "nvcc ${CUDAToolkit_VERSION} does not work with ${CMAKE_CXX_COMPILER}. Set CXX to a compiler that it "
      "supports and configure in an empty folder, or pass -DUNISONO_CUDA=OFF. It said:\n${nvcc_errors}")
  endif()
  message(STATUS "Building the GPU backends, with nvcc ${CUDAToolkit_VERSION}")
  set(UNISONO_HAS_CUDA ON)
endif()

# The layer of `unisono nccl` needs NCCL's header, and then works with any version. A sanitizer's own
# dlsym would be in the way of the layer's.
set(UNISONO_NCCL_LAYER)
if(UNISONO_HAS_CUDA)
  find_path(UNISONO_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  if(UNISONO_NCCL_INCLUDE_DIR)
    file(STRINGS ${UNISONO_NCCL_INCLUDE_DIR}/nccl.h is_new_enough REGEX "define NCCL_REVOKE_DEFAULT")
  endif()
  if(is_new_enough AND NOT UNISONO_SANITIZE)
    set(UNISONO_NCCL_LAYER unisono_nccl unisono_nccl_layer)
  else()
    message(STATUS "Building without the NCCL layer, which needs the nccl.h of 2.28.7 or later")
  endif()
endif()

# Each architecture's PTX goes into the fatbin as text, beside the code that is assembled from it. The
# driver compiles the newest for later GPUs, and the tests interpret them all.
function(unisono_add_fatbin source output)
  set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER}
           $<$<BOOL:${UNISONO_WERROR}>:--Werror=all-warnings>)
  foreach(architecture IN LISTS UNISONO_CUDA_ARCHITECTURES)
    set(stem ${output}.${architecture})
    # A fused multiply-add would change the bits.
    add_custom_command(
      OUTPUT ${stem}.ptx ${stem}.cubin
      COMMAND ${nvcc} -std=c++20 --expt-relaxed-constexpr --fmad=false -ptx -arch=compute_${architecture}
              -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -MD -MF ${stem}.d
              ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${stem}.ptx
      COMMAND ${nvcc} --fmad=false -cubin -arch=sm_${architecture}
              -Xptxas=--warn-on-spills,--warn-on-local-memory-usage ${stem}.ptx -o ${stem}.cubin
      DEPENDS ${source} DEPFILE ${stem}.d VERBATIM COMMAND_EXPAND_LISTS)
    list(APPEND parts ${stem}.ptx ${stem}.cubin)
    list(APPEND images --image3=kind=elf,sm=${architecture},file=${stem}.cubin
                       --image3=kind=ptx,sm=${architecture},file=${stem}.ptx)
  endforeach()
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CUDAToolkit_BIN_DIR}/fatbinary -64 --compress=false --create=${output} ${images}
    DEPENDS ${parts} VERBATIM)
endfunction()
