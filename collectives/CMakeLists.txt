set(sources
    src/cores.cpp
    src/deadline.cpp
    src/devices.cpp
    src/failure.cpp
    src/host_channel.cpp
    src/journal.cpp
    src/log.cpp
    src/mpi_calls.cpp
    src/progress.cpp
    src/side_channel.cpp
    src/timeline.cpp
    src/watchdog.cpp
    src/world.cpp
    src/world_state.cpp
    src/cpu/backend.cpp
    src/cpu/communicator.cpp
    src/cpu/communicator_windows.cpp
    src/cpu/window.cpp
    src/cpu/worker.cpp)
if(TANDEM_HAS_CUDA)
  list(APPEND sources src/cuda/backend.cpp src/cuda/clock.cpp src/cuda/communicator.cpp src/cuda/handles.cpp)
else()
  list(APPEND sources src/cuda/absent.cpp)
endif()

add_library(tandem_collectives STATIC ${sources})
add_library(tandem::collectives ALIAS tandem_collectives)
tandem_own_target(tandem_collectives)
target_include_directories(tandem_collectives PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" PRIVATE src)
target_link_libraries(tandem_collectives PUBLIC MPI::MPI_CXX Threads::Threads PRIVATE spdlog::spdlog)
if(TANDEM_HAS_CUDA)
  target_link_libraries(tandem_collectives PRIVATE tandem::cudart tandem::nccl ${CMAKE_DL_LIBS})
endif()

# The private headers, for the runtime and the tests.
add_library(tandem_collectives_internal INTERFACE)
target_include_directories(tandem_collectives_internal INTERFACE "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/src>")
target_link_libraries(tandem_collectives_internal INTERFACE tandem_collectives)
