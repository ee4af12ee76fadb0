# The kernels, and the choice among them. The CPU's loops and the GPU's compiler need no libtorch.
target_sources(tandem_runtime PRIVATE
  src/kernels/choice.cpp src/kernels/cpu/kernels.cpp src/kernels/cuda/experts.cpp
  src/kernels/cuda/fp8.cpp src/kernels/cuda/heads.cpp
  src/kernels/cuda/kernels.cpp src/kernels/cuda/slice_list.cpp src/kernels/cuda/update.cpp
  src/kernels/libtorch/experts.cpp
  src/kernels/libtorch/fp8.cpp src/kernels/libtorch/kernels.cpp src/kernels/libtorch/update.cpp
  src/kernels/qk_norm.cpp src/kernels/random_bits.cpp src/kernels/trials/fp8.cpp src/kernels/trials/layers.cpp
  src/kernels/trials/experts.cpp src/kernels/trials/update.cpp src/kernels/trials.cpp)

# Adds loops for the CPU to tandem_plain.
function(tandem_cpu_loops source)
  target_sources(tandem_plain PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-trapping-math;-fno-math-errno")
  # Copies for newer processors are chosen when the program starts, which is too early for
  # ThreadSanitizer.
  include(CheckCXXSourceCompiles)
  set(cloned "__attribute__((target_clones(\"avx512f\", \"avx2\", \"default\")))")
  check_cxx_source_compiles("${cloned} int f() { return 0; } int main() { return f(); }" TANDEM_HAS_WIDE_CLONES)
  if(TANDEM_HAS_WIDE_CLONES AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
    set_source_files_properties(${source} PROPERTIES COMPILE_DEFINITIONS TANDEM_CLONES)
  endif()
endfunction()
tandem_cpu_loops(src/kernels/cpu/loops.cpp)

if(NOT TANDEM_HAS_CUDA)
  target_sources(tandem_plain PRIVATE src/kernels/cuda/absent.cpp)
  return()
endif()

# The GPU's kernels go into the library as text.
set(sources "")
foreach(name arguments.h prelude.cu cross_entropy.cu experts.cu fp8.cu gate.cu norm.cu qk_norm.cu rotary.cu
             rounding.cu routing.cu sort.cu update.cu)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/cuda/${name}")
  file(READ "${CMAKE_CURRENT_LIST_DIR}/cuda/${name}" text)
  string(APPEND sources "{\"${name}\", R\"source(${text})source\"},\n")
endforeach()
file(CONFIGURE OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/generated/kernel_sources.inc" CONTENT "@sources@" @ONLY)

target_sources(tandem_plain PRIVATE src/kernels/cuda/cubin_cache.cpp)
add_library(tandem_nvrtc_kernels OBJECT src/kernels/cuda/compiler.cpp src/kernels/cuda/gpu.cpp)
tandem_own_target(tandem_nvrtc_kernels)
target_compile_options(tandem_nvrtc_kernels PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(tandem_nvrtc_kernels PRIVATE src "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_link_libraries(tandem_nvrtc_kernels PRIVATE tandem_collectives_internal tandem::cudart tandem::nvrtc)
target_sources(tandem_runtime PRIVATE $<TARGET_OBJECTS:tandem_nvrtc_kernels>)
