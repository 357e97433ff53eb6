# nvcc builds only device code, which the library embeds and hands to the driver. Nothing links CUDA.
set(UNISONO_HAS_CUDA OFF)
if(UNISONO_CUDA)
  find_package(CUDAToolkit 12.8 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(UNISONO_HAS_CUDA ON)
  else()
    message(STATUS "No nvcc 12.8 or later: building without GPU kernels")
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
      COMMAND ${nvcc} -std=c++20 --fmad=false -ptx -arch=compute_${architecture}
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
