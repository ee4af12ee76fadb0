# Finds libtorch under CMAKE_PREFIX_PATH and declares tandem::torch. With a CUDA build it also
# declares tandem::cudart and tandem::nccl, and sets TANDEM_HAS_CUDA.
#
# libtorch's own package file is not used: it insists on nvcc, which Tandem does not need.

set(hints "")
foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
  # torch.utils.cmake_prefix_path points at share/cmake.
  list(APPEND hints "${prefix}/lib" "${prefix}/../../lib")
endforeach()
find_library(TANDEM_TORCH_CPU torch_cpu HINTS ${hints})
if(NOT TANDEM_TORCH_CPU)
  message(FATAL_ERROR "libtorch was not found. Pass -DCMAKE_PREFIX_PATH=<the folder with its lib/ "
                      "and include/>, or use launch/train, which installs it.")
endif()
cmake_path(GET TANDEM_TORCH_CPU PARENT_PATH torch_lib)
file(REAL_PATH "${torch_lib}" torch_lib)
find_path(TANDEM_TORCH_INCLUDE torch/csrc/api/include/torch/torch.h HINTS "${torch_lib}/../include"
          REQUIRED)

set(torch_version "")
foreach(header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
  if(NOT torch_version AND EXISTS "${TANDEM_TORCH_INCLUDE}/${header}")
    file(READ "${TANDEM_TORCH_INCLUDE}/${header}" text)
    if(text MATCHES "define TORCH_VERSION_MAJOR ([0-9]+).*define TORCH_VERSION_MINOR ([0-9]+)")
      set(torch_version "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
    endif()
  endif()
endforeach()
if(NOT torch_version OR torch_version VERSION_LESS 2.10)
  message(FATAL_ERROR "Tandem needs libtorch 2.10 or newer; ${torch_lib} holds '${torch_version}'.")
endif()

add_library(tandem::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(tandem::torch INTERFACE "${TANDEM_TORCH_INCLUDE}"
                           "${TANDEM_TORCH_INCLUDE}/torch/csrc/api/include")
target_link_libraries(tandem::torch INTERFACE "${torch_lib}/libtorch_cpu.so" "${torch_lib}/libc10.so")

set(TANDEM_HAS_CUDA OFF)
if(NOT EXISTS "${torch_lib}/libtorch_cuda.so")
  message(STATUS "Tandem: libtorch ${torch_version} has no CUDA, so the CUDA back end is left out")
  return()
endif()

# The libraries that libtorch itself loads come first: those of the wheels beside it.
set(wheels "${torch_lib}/../../nvidia")
set(roots "${wheels}/cu13" "${wheels}/cuda_runtime" "${wheels}/cuda_nvcc" "${wheels}/nccl"
          "${torch_lib}/.." "${torch_lib}/../targets/${CMAKE_SYSTEM_PROCESSOR}-linux"
          ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{NCCL_HOME} /usr/local/cuda)
find_library(TANDEM_CUDART NAMES libcudart.so.13 libcudart.so.12 NAMES_PER_DIR HINTS ${roots}
             PATH_SUFFIXES lib lib64)
find_library(TANDEM_NCCL libnccl.so.2 HINTS ${roots} PATH_SUFFIXES lib lib64)
find_path(TANDEM_CUDART_INCLUDE cuda_runtime_api.h HINTS ${roots} PATH_SUFFIXES include)
# The wheel's cudart lacks these headers; triton, which the wheel also brings, has a copy.
find_path(TANDEM_CUDA_CRT_INCLUDE crt/host_defines.h HINTS ${roots}
          "${torch_lib}/../../triton/backends/nvidia" PATH_SUFFIXES include)
find_path(TANDEM_NCCL_INCLUDE nccl.h HINTS ${roots} PATH_SUFFIXES include)
option(TANDEM_CUDA "Build the CUDA back end if libtorch has CUDA" ON)
if(NOT TANDEM_CUDA)
  message(STATUS "Tandem: TANDEM_CUDA is off, so the CUDA back end is left out")
  return()
endif()
foreach(part CUDART NCCL CUDART_INCLUDE CUDA_CRT_INCLUDE NCCL_INCLUDE)
  if(NOT TANDEM_${part})
    message(FATAL_ERROR "This libtorch has CUDA, but TANDEM_${part} was not found. Set CUDA_HOME or "
                        "NCCL_HOME (beside a wheel: pip install nvidia-cuda-crt), or pass "
                        "-DTANDEM_CUDA=OFF to build for the CPU alone.")
  endif()
  file(REAL_PATH "${TANDEM_${part}}" found_${part})
endforeach()

set(TANDEM_HAS_CUDA ON)
add_library(tandem::cudart INTERFACE IMPORTED GLOBAL)
target_include_directories(tandem::cudart INTERFACE "${found_CUDART_INCLUDE}" "${found_CUDA_CRT_INCLUDE}")
target_link_libraries(tandem::cudart INTERFACE "${found_CUDART}")
add_library(tandem::nccl INTERFACE IMPORTED GLOBAL)
target_include_directories(tandem::nccl INTERFACE "${found_NCCL_INCLUDE}")
target_link_libraries(tandem::nccl INTERFACE "${found_NCCL}")
# Nothing refers to torch_cuda by name; loading it is what registers the kernels.
add_library(tandem::torch_cuda INTERFACE IMPORTED GLOBAL)
target_link_libraries(
  tandem::torch_cuda
  INTERFACE "-Wl,--push-state,--no-as-needed" "${torch_lib}/libtorch_cuda.so" "-Wl,--pop-state"
            "${torch_lib}/libc10_cuda.so" tandem::cudart)
message(STATUS "Tandem: libtorch ${torch_version}, with the CUDA back end")
