# How Tandem's own targets are compiled.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  find_program(TANDEM_CCACHE ccache)
  if(TANDEM_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    # Without this sloppiness, ccache skips every file that uses a precompiled header. In its depend
    # mode a miss costs no run of the preprocessor.
    set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_DEPEND=1 "${TANDEM_CCACHE}")
  endif()
endif()

# Adds files from the folder of the calling list.
function(tandem_sources target)
  list(TRANSFORM ARGN PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
  target_sources(${target} PRIVATE ${ARGN})
endfunction()

# Compiles a target's files from one module as one, since most of a file's time goes into its headers.
# So names in anonymous namespaces must differ within a module.
function(tandem_join_sources target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TANDEM_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE OUTPUT_VARIABLE path)
    file(RELATIVE_PATH path "${PROJECT_SOURCE_DIR}" "${path}")
    get_source_file_property(group "${source}" UNITY_GROUP)
    if(NOT group AND path MATCHES "^(runtime/src|tests/runtime|tests|examples|collectives)/([a-z_]+)/")
      string(MAKE_C_IDENTIFIER "${CMAKE_MATCH_1}/${CMAKE_MATCH_2}" group)
      set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

function(tandem_own_target target)
  cmake_language(EVAL CODE "cmake_language(DEFER CALL tandem_join_sources ${target})")
  target_compile_features(${target} PUBLIC cxx_std_20)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON)
  # Options are aggregates, and naming only some of their fields is how they are meant to be used.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                                           $<$<BOOL:${TANDEM_WERROR}>:-Werror>)
endfunction()

# A target whose files include libtorch. These share one precompiled header, and so their flags.
# They only call libtorch's kernels, so -O1 runs as fast as -O3 and compiles in half the time.
function(tandem_torch_target target)
  tandem_own_target(${target})
  target_link_libraries(${target} PUBLIC tandem::torch MPI::MPI_CXX)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1> -fPIC)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  if(NOT TARGET tandem_pch)
    file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/pch.cpp" CONTENT "")
    add_library(tandem_pch OBJECT "${PROJECT_BINARY_DIR}/pch.cpp")
    tandem_torch_target(tandem_pch)
    # Only what nearly every file needs: GCC instantiates the header's templates anew in each.
    target_precompile_headers(tandem_pch PRIVATE <torch/nn/module.h> <torch/optim/optimizer.h>
                              <torch/types.h>)
  endif()
  if(NOT target STREQUAL tandem_pch)
    target_precompile_headers(${target} REUSE_FROM tandem_pch)
  endif()
endfunction()
