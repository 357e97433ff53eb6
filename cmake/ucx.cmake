# UCX is loaded at run time, so only its headers are needed. Without them, UNISONO_WHY_NO_UCX gives the
# reason and the remedy, which the library repeats to a program that asks for UCX.
set(UNISONO_HAS_UCX OFF)

function(unisono_read_ucx_version folder result)
  file(STRINGS ${folder}/ucp/api/ucp_version.h lines REGEX "^#define UCP_API_M(AJ|IN)OR ")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(JOIN numbers . version)
  set(${result} ${version} PARENT_SCOPE)
endfunction()

if(NOT UNISONO_UCX)
  set(UNISONO_WHY_NO_UCX "UNISONO_UCX was OFF. Build again with -DUNISONO_UCX=ON")
  return()
endif()

# 1.13 is the first whose sends and receives take a memory handle. The library checks for the same
# version when it loads UCX.
set(oldest_ucx 1.13)
find_path(UNISONO_UCX_INCLUDE_DIR ucp/api/ucp_version.h)
if(NOT UNISONO_UCX_INCLUDE_DIR)
  set(UNISONO_WHY_NO_UCX "UCX's headers were not found. Install UCX ${oldest_ucx} or later \
(libucx-dev, or conda-forge's ucx), and build again")
  message(STATUS "Building without RDMA: ${UNISONO_WHY_NO_UCX}")
  return()
endif()

unisono_read_ucx_version(${UNISONO_UCX_INCLUDE_DIR} ucx_version)
if(ucx_version VERSION_LESS oldest_ucx)
  set(UNISONO_WHY_NO_UCX "UCX ${ucx_version} was too old. Install ${oldest_ucx} or later, such as \
conda-forge's ucx, and build again with its prefix in CMAKE_PREFIX_PATH")
  message(WARNING "Building without RDMA: ${UNISONO_WHY_NO_UCX}")
  # A cached folder would hide a newer UCX from the next search.
  unset(UNISONO_UCX_INCLUDE_DIR CACHE)
  return()
endif()

message(STATUS "Building for RDMA, with UCX ${ucx_version}")
set(UNISONO_HAS_UCX ON)
