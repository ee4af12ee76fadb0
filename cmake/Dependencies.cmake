# What every build of Tandem needs. Sets TANDEM_HAS_CUDA.

include("${CMAKE_CURRENT_LIST_DIR}/Libtorch.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/Spdlog.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/WebP.cmake")

# tests/package/test_matrix.py builds against both.
set(oldest_torch 2.10)
set(newest_torch 2.16)

function(tandem_check_torch_version)
  if(torch_version VERSION_LESS oldest_torch)
    tandem_refuse("Tandem needs libtorch ${oldest_torch} or newer, but ${torch_lib} holds "
                  "${torch_version}. Put a newer one first in CMAKE_PREFIX_PATH.")
  endif()
  if(torch_version VERSION_GREATER "${newest_torch}.99")
    message(WARNING "Tandem is tested with libtorch up to ${newest_torch}, but ${torch_lib} holds "
                    "${torch_version}. It uses libtorch's internals, so run its tests with this one.")
  endif()
endfunction()

set(TANDEM_HAS_CUDA OFF)
tandem_find_libtorch("")
if(NOT problem)
  tandem_check_torch_version()
endif()
if(NOT problem)
  tandem_import_libtorch()
endif()
if(NOT problem AND TANDEM_CUDA AND torch_has_cuda)
  set(TANDEM_HAS_CUDA ON)
  tandem_import_cuda(
    "beside a wheel run `pip install nvidia-cuda-crt nvidia-cuda-cccl`, or pass -DTANDEM_CUDA=OFF to build for the CPU alone"
    HEADERS)
endif()
if(problem)
  message(FATAL_ERROR "${problem}")
elseif(TANDEM_HAS_CUDA)
  message(STATUS "Tandem: libtorch ${torch_version}, with the CUDA back end")
elseif(torch_has_cuda)
  message(STATUS "Tandem: libtorch ${torch_version}; TANDEM_CUDA is off, so the CUDA back end is left out")
else()
  message(STATUS "Tandem: libtorch ${torch_version} has no CUDA, so the CUDA back end is left out")
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
tandem_find_spdlog(REQUIRED)
find_package(nlohmann_json REQUIRED)
