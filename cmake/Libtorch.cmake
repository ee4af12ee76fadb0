# Finds libtorch and declares its targets, for Tandem's own build and for the installed package.
#
# libtorch's own package file is not used: it insists on nvcc, which Tandem does not need.

# Leaves the calling function, whose caller finds the text in `problem`. The libtorch is forgotten,
# so that naming another takes effect in the same build folder.
macro(tandem_refuse)
  string(CONCAT problem ${ARGV})
  set(problem "${problem}" PARENT_SCOPE)
  unset(TANDEM_TORCH_CPU CACHE)
  return()
endmacro()

# Sets `result` to ON or OFF: whether the preprocessor finds `condition` true after `header`.
# Further arguments are the targets that bring that header.
function(tandem_preprocessor_says result header condition)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/tandem")
  file(WRITE "${folder}/ask.cpp" "#include <${header}>\n#if !(${condition})\n#error\n#endif\n")
  get_directory_property(definitions COMPILE_DEFINITIONS)
  get_directory_property(options COMPILE_OPTIONS)
  list(TRANSFORM definitions PREPEND -D)
  list(APPEND definitions ${options})
  list(FILTER definitions INCLUDE REGEX "^-D_GLIBCXX_USE_CXX11_ABI|^-stdlib=")
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(TANDEM_ANSWER "${folder}" "${folder}/ask.cpp" COMPILE_DEFINITIONS ${definitions}
              LINK_LIBRARIES ${ARGN})
  if(TANDEM_ANSWER)
    set(${result} ON PARENT_SCOPE)
  else()
    set(${result} OFF PARENT_SCOPE)
  endif()
  unset(TANDEM_ANSWER CACHE)
endfunction()

# Takes the libtorch of the project's own find_package(Torch), or else the first under
# CMAKE_PREFIX_PATH, or else the one in the folder `fallback`. Sets `problem`, or these:
#   torch_lib, torch_include   its folders
#   torch_version              such as 2.11.0
#   torch_has_cuda             ON or OFF
#   torch_cuda_major           such as 13; empty if it names no CUDA runtime
#   torch_cxx11_abi            ON or OFF
function(tandem_find_libtorch fallback)
  set(problem "" PARENT_SCOPE)
  if(Torch_DIR AND EXISTS "${Torch_DIR}/../../../lib/libtorch_cpu.so")
    set(TANDEM_TORCH_CPU "${Torch_DIR}/../../../lib/libtorch_cpu.so")
  endif()
  cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST from_environment)
  list(APPEND CMAKE_PREFIX_PATH ${from_environment})
  # torch.utils.cmake_prefix_path points at share/cmake.
  list(TRANSFORM CMAKE_PREFIX_PATH REPLACE "/share/cmake/?$" "")
  find_library(TANDEM_TORCH_CPU libtorch_cpu.so HINTS ${fallback})
  if(NOT TANDEM_TORCH_CPU)
    tandem_refuse("libtorch was not found. Add the folder that holds its lib/ and include/ to "
                  "CMAKE_PREFIX_PATH. In Tandem's checkout, launch/setup installs one.")
  endif()
  cmake_path(GET TANDEM_TORCH_CPU PARENT_PATH lib)
  file(REAL_PATH "${lib}" lib)
  find_path(TANDEM_TORCH_INCLUDE torch/csrc/api/include/torch/torch.h
            PATHS "${lib}/../include" "${lib}/../../include" NO_DEFAULT_PATH NO_CACHE)
  if(NOT TANDEM_TORCH_INCLUDE OR NOT EXISTS "${lib}/libc10.so")
    tandem_refuse("The libtorch in ${lib} lacks its headers or libc10.so. Put a complete one first "
                  "in CMAKE_PREFIX_PATH.")
  endif()

  set(version "")
  foreach(header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
    if(NOT version AND EXISTS "${TANDEM_TORCH_INCLUDE}/${header}")
      file(READ "${TANDEM_TORCH_INCLUDE}/${header}" text)
      if(text MATCHES "_MAJOR ([0-9]+).*_MINOR ([0-9]+).*_PATCH ([0-9]+)")
        set(version "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}.${CMAKE_MATCH_3}")
      endif()
    endif()
  endforeach()
  if(NOT version)
    tandem_refuse("The headers in ${TANDEM_TORCH_INCLUDE} give no version of libtorch. Put another "
                  "libtorch first in CMAKE_PREFIX_PATH.")
  endif()

  set(has_cuda OFF)
  set(cuda_major "")
  if(EXISTS "${lib}/libtorch_cuda.so" AND EXISTS "${lib}/libc10_cuda.so")
    set(has_cuda ON)
    file(STRINGS "${lib}/libc10_cuda.so" cudart REGEX "^libcudart.*\\.so\\.[0-9]+$" LIMIT_COUNT 1)
    string(REGEX MATCH "[0-9]+$" cuda_major "${cudart}")
  endif()

  set(cxx11_abi OFF)
  file(STRINGS "${lib}/libc10.so" symbol REGEX "^_ZN3c10.*__cxx11" LIMIT_COUNT 1)
  if(symbol)
    set(cxx11_abi ON)
  endif()

  set(torch_include "${TANDEM_TORCH_INCLUDE}" PARENT_SCOPE)
  foreach(fact lib version has_cuda cuda_major cxx11_abi)
    set(torch_${fact} "${${fact}}" PARENT_SCOPE)
  endforeach()
endfunction()

# Declares tandem::torch for the libtorch that was found, or sets `problem`.
function(tandem_import_libtorch)
  tandem_preprocessor_says(cxx11_abi cstddef _GLIBCXX_USE_CXX11_ABI)
  if(NOT cxx11_abi STREQUAL torch_cxx11_abi)
    tandem_refuse("libstdc++'s C++11 ABI is ${torch_cxx11_abi} in the libtorch in ${torch_lib}, but "
                  "${cxx11_abi} in this project. Make _GLIBCXX_USE_CXX11_ABI and -stdlib in the "
                  "compiler's flags agree with libtorch, or use another build of libtorch.")
  endif()
  if(TARGET tandem::torch)
    return()
  endif()
  add_library(tandem::torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(tandem::torch INTERFACE "${torch_include}"
                                                     "${torch_include}/torch/csrc/api/include")
  target_link_libraries(tandem::torch INTERFACE "${torch_lib}/libtorch_cpu.so" "${torch_lib}/libc10.so")
  # conda's libtorch needs the libstdc++ beside it, which may be newer than the compiler's.
  if(EXISTS "${torch_lib}/../conda-meta" AND EXISTS "${torch_lib}/libstdc++.so.6")
    target_link_libraries(tandem::torch INTERFACE "${torch_lib}/libstdc++.so.6")
  endif()
endfunction()

# Declares tandem::cudart, tandem::nccl, tandem::nvrtc and tandem::torch_cuda, or sets `problem`, which
# then ends with `remedy`. Only Tandem's own sources need the HEADERS.
function(tandem_import_cuda remedy)
  cmake_parse_arguments(PARSE_ARGV 1 WITH HEADERS "" "")
  # The libraries that libtorch itself loads come first: those of the wheels beside it.
  set(wheels "${torch_lib}/../../nvidia")
  set(roots "${wheels}/cu13" "${wheels}/cuda_runtime" "${wheels}/cuda_nvcc" "${wheels}/cuda_nvrtc"
            "${wheels}/nccl" "${torch_lib}/.." "${torch_lib}/../targets/${CMAKE_SYSTEM_PROCESSOR}-linux"
            ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{NCCL_HOME} /usr/local/cuda)
  set(cudart libcudart.so.13 libcudart.so.12)
  if(torch_cuda_major)
    set(cudart libcudart.so.${torch_cuda_major})
  endif()
  string(REPLACE cudart nvrtc nvrtc "${cudart}")
  set(parts CUDART NCCL NVRTC NVRTC_BUILTINS)
  find_library(TANDEM_CUDART NAMES ${cudart} NAMES_PER_DIR HINTS ${roots} PATH_SUFFIXES lib lib64)
  find_library(TANDEM_NCCL libnccl.so.2 HINTS ${roots} PATH_SUFFIXES lib lib64)
  find_library(TANDEM_NVRTC NAMES ${nvrtc} NAMES_PER_DIR HINTS ${roots} PATH_SUFFIXES lib lib64)
  cmake_path(GET TANDEM_NVRTC PARENT_PATH nvrtc_folder)
  file(GLOB builtins RELATIVE "${nvrtc_folder}" "${nvrtc_folder}/libnvrtc-builtins.so.${torch_cuda_major}*")
  find_library(TANDEM_NVRTC_BUILTINS NAMES ${builtins} nvrtc-builtins PATHS "${nvrtc_folder}" NO_DEFAULT_PATH)
  if(WITH_HEADERS)
    list(APPEND parts CUDART_INCLUDE CUDA_CRT_INCLUDE CCCL_INCLUDE NCCL_INCLUDE NVRTC_INCLUDE)
    find_path(TANDEM_CUDART_INCLUDE cuda_runtime_api.h HINTS ${roots} PATH_SUFFIXES include)
    # The wheel's cudart lacks these headers; triton, which the wheel also brings, has a copy.
    find_path(TANDEM_CUDA_CRT_INCLUDE crt/host_defines.h HINTS ${roots}
              "${torch_lib}/../../triton/backends/nvidia" PATH_SUFFIXES include)
    find_path(TANDEM_CCCL_INCLUDE nv/target HINTS ${roots} "${wheels}/cuda_cccl"
              PATH_SUFFIXES include include/cccl)
    find_path(TANDEM_NCCL_INCLUDE nccl.h HINTS ${roots} PATH_SUFFIXES include)
    find_path(TANDEM_NVRTC_INCLUDE nvrtc.h HINTS ${roots} PATH_SUFFIXES include)
  endif()
  foreach(part IN LISTS parts)
    if(NOT TANDEM_${part})
      tandem_refuse("The libtorch in ${torch_lib} has CUDA ${torch_cuda_major}, but TANDEM_${part} "
                    "was not found. Set CUDA_HOME or NCCL_HOME, or ${remedy}.")
    endif()
    file(REAL_PATH "${TANDEM_${part}}" found_${part})
  endforeach()
  if(TARGET tandem::torch_cuda)
    return()
  endif()

  add_library(tandem::cudart INTERFACE IMPORTED GLOBAL)
  target_link_libraries(tandem::cudart INTERFACE "${found_CUDART}")
  add_library(tandem::nccl INTERFACE IMPORTED GLOBAL)
  target_link_libraries(tandem::nccl INTERFACE "${found_NCCL}")
  add_library(tandem::nvrtc INTERFACE IMPORTED GLOBAL)
  target_link_libraries(tandem::nvrtc INTERFACE "${found_NVRTC}")
  if(WITH_HEADERS)
    target_include_directories(tandem::cudart INTERFACE "${found_CUDART_INCLUDE}" "${found_CUDA_CRT_INCLUDE}"
                                                        "${found_CCCL_INCLUDE}")
    target_include_directories(tandem::nccl INTERFACE "${found_NCCL_INCLUDE}")
    target_include_directories(tandem::nvrtc INTERFACE "${found_NVRTC_INCLUDE}")
  endif()
  # Nothing refers to torch_cuda by name; loading it is what registers the kernels. NVRTC, which cuDNN
  # uses too, opens its builtins by name, and a wheel's folder is on no search path; but it finds them
  # if they are loaded. The two share one pair of flags, since CMake would merge a second with it.
  add_library(tandem::torch_cuda INTERFACE IMPORTED GLOBAL)
  target_link_libraries(
    tandem::torch_cuda
    INTERFACE "-Wl,--push-state,--no-as-needed" "${torch_lib}/libtorch_cuda.so" "${found_NVRTC_BUILTINS}"
              "-Wl,--pop-state" "${torch_lib}/libc10_cuda.so" tandem::cudart tandem::nvrtc)
endfunction()
