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

set(unisono_gencode)
foreach(architecture IN LISTS UNISONO_CUDA_ARCHITECTURES)
  list(APPEND unisono_gencode -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET UNISONO_CUDA_ARCHITECTURES -1 newest)
list(APPEND unisono_gencode -gencode=arch=compute_${newest},code=compute_${newest})

function(unisono_nvcc source output)
  # A fused multiply-add would change the bits.
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 --fmad=false -ccbin ${CMAKE_CXX_COMPILER} ${ARGN}
            $<$<BOOL:${UNISONO_WERROR}>:--Werror=all-warnings>
            -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -MD -MF ${output}.d
            ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${output}
    DEPENDS ${source} DEPFILE ${output}.d VERBATIM COMMAND_EXPAND_LISTS)
endfunction()
