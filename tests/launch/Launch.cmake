# Faults for LD_PRELOAD.
foreach(fault lossy_network other_libraries)
  string(REPLACE _ - library ${fault})
  add_library(${library} MODULE launch/${fault}.cpp)
  tandem_own_target(${library})
  target_link_libraries(${library} PRIVATE MPI::MPI_CXX)
  set_target_properties(${library} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
endforeach()

if(TANDEM_HAS_CUDA)
  find_package(CLI11 REQUIRED)
  get_target_property(parts tandem LINK_LIBRARIES)
  test_program(tandem-doubles doubles ${doubles_device} ${parts})
  target_sources(tandem-doubles PRIVATE $<TARGET_OBJECTS:tandem>)
endif()

python_test(launch/test_cluster FULL)
python_test(launch/test_doctor FULL)
python_test(launch/test_slurm FULL)
