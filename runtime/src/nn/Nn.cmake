# The fused layers. Their loops for the CPU need no libtorch.
set(loops src/nn/kernels.cpp src/nn/packing.cpp)
target_sources(tandem_plain PRIVATE ${loops})
set_source_files_properties(${loops} PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-trapping-math;-fno-math-errno")

# Copies for newer processors are chosen when the program starts, which is too early for
# ThreadSanitizer.
include(CheckCXXSourceCompiles)
set(cloned "__attribute__((target_clones(\"avx512f\", \"avx2\", \"default\")))")
check_cxx_source_compiles("${cloned} int f() { return 0; } int main() { return f(); }" TANDEM_HAS_WIDE_CLONES)
if(TANDEM_HAS_WIDE_CLONES AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  set_source_files_properties(${loops} PROPERTIES COMPILE_DEFINITIONS TANDEM_CLONES)
endif()

target_sources(tandem_runtime PRIVATE src/nn/layers.cpp src/nn/loss.cpp src/nn/node.cpp src/nn/products.cpp
                                      src/nn/rows.cpp src/nn/tiles.cpp)
