# What `cmake --install` and CPack deliver.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/Tandem")

# Installs libraries named tandem_NAME, which the file `export`.cmake imports as tandem::NAME.
function(tandem_install_libraries export)
  foreach(name IN LISTS ARGN)
    set_target_properties(tandem_${name} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS tandem_${name} EXPORT ${export} INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  endforeach()
  install(EXPORT ${export} NAMESPACE tandem:: DESTINATION "${package_folder}")
endfunction()

tandem_install_libraries(TandemTargets collectives collectives_internal models models_plain plain runtime)

set(absent_headers "")
# A component that this build may lack. `headers` matches its own, below tandem/. Sets has_NAME.
function(tandem_install_component name headers)
  if(TARGET tandem_${name})
    tandem_install_libraries(TandemTargets_${name} ${name} ${ARGN})
    set(has_${name} ON PARENT_SCOPE)
  else()
    set(has_${name} OFF PARENT_SCOPE)
    set(absent_headers ${absent_headers} REGEX "/include/tandem/(${headers})$" EXCLUDE PARENT_SCOPE)
  endif()
endfunction()
tandem_install_component(vision "transforms[.]h|vision[.]h" vision_libraries vision_plain)
tandem_install_component(train "train[.]h|train" train_plain)
tandem_install_component(train_vision "train/image_data[.]h")
install(DIRECTORY collectives/include/tandem runtime/include/tandem TYPE INCLUDE ${absent_headers})

# The programs find their libraries where the build did, unless LD_LIBRARY_PATH names other folders.
# These are listed because the link path leaves out a Python environment inside the checkout.
set(library_folders ${CMAKE_INSTALL_RPATH} "${torch_lib}")
if(TANDEM_HAS_CUDA)
  foreach(library tandem::cudart tandem::nccl tandem::nvrtc)
    get_target_property(file ${library} INTERFACE_LINK_LIBRARIES)
    cmake_path(GET file PARENT_PATH folder)
    list(APPEND library_folders "${folder}")
  endforeach()
endif()
foreach(program tandem tandem-images tandem-lm)
  if(TARGET ${program})
    set_target_properties(${program} PROPERTIES INSTALL_RPATH "${library_folders}"
                          INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
    install(TARGETS ${program})
  endif()
endforeach()

tandem_preprocessor_says(has_open_mpi mpi.h OPEN_MPI MPI::MPI_CXX)
configure_file(cmake/TandemConfig.cmake.in package-files/TandemConfig.cmake @ONLY)
write_basic_package_version_file(package-files/TandemConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/package-files/TandemConfig.cmake"
              "${PROJECT_BINARY_DIR}/package-files/TandemConfigVersion.cmake" cmake/Libtorch.cmake
              cmake/Spdlog.cmake cmake/WebP.cmake DESTINATION "${package_folder}")

if(PROJECT_IS_TOP_LEVEL)
  set(flavour cpu)
  if(TANDEM_HAS_CUDA)
    set(flavour cuda${torch_cuda_major})
  endif()
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "tandem-${PROJECT_VERSION}-libtorch${torch_version}-${flavour}-${CMAKE_SYSTEM_PROCESSOR}")
  # This leaves out the target package_source, which would pack every build folder too.
  set(CPACK_SOURCE_OUTPUT_CONFIG_FILE "${PROJECT_BINARY_DIR}/package-files/CPackSourceConfig.cmake")
  include(CPack)
endif()
