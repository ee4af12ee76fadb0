# Between tensors and the world.
tandem_sources(tandem_plain available_memory.cpp)
tandem_sources(tandem_runtime all_to_all.cpp collectives.cpp group.cpp host_memory.cpp inline_collective.cpp
               memory_meter.cpp metrics.cpp)
if(TANDEM_HAS_CUDA)
  tandem_sources(tandem_runtime cuda.cpp)
  target_link_libraries(tandem_runtime PRIVATE tandem::torch_cuda)
else()
  tandem_sources(tandem_runtime cpu.cpp)
endif()
# The emulated GPU replaces these at link time, so each must be an object of its own.
set_source_files_properties(src/device/cpu.cpp src/device/cuda.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
