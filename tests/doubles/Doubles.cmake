# The real CUDA back end's objects, with their calls of cudart and NCCL sent to the doubles.

test_objects(doubles doubles/cudart.cpp doubles/device_model.cpp doubles/emulator/emulator.cpp
             doubles/launches.cpp doubles/nccl.cpp)
target_compile_options(doubles PRIVATE -O2)
target_link_libraries(doubles PUBLIC tandem::cudart tandem::nccl)
foreach(source cudart launches nccl)
  set(file "${CMAKE_CURRENT_SOURCE_DIR}/doubles/${source}.cpp")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  file(READ "${file}" text)
  string(REGEX MATCHALL "TANDEM_DOUBLE\\([A-Za-z]+" calls "${text}")
  list(TRANSFORM calls REPLACE "TANDEM_DOUBLE\\(" "LINKER:--wrap=")
  target_link_options(doubles INTERFACE ${calls})
endforeach()
target_link_options(doubles INTERFACE LINKER:--wrap=cudaGetDeviceProperties_v2 # CUDA 12's names
                                      LINKER:--wrap=cudaEventElapsedTime_v2)

# The kernels' own sources, for the host. They take only two small headers from libtorch.
function(host_kernels name)
  test_objects(${name} ${ARGN})
  target_link_libraries(${name} PUBLIC tandem::torch)
  target_compile_options(${name} PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas)
endfunction()
include("${CMAKE_CURRENT_LIST_DIR}/emulator/PlantedFaults.cmake")
host_kernels(planted_kernels "${planted_faults}")
host_kernels(plain_kernels doubles/emulator/host_kernels.cpp)
target_compile_options(plain_kernels PRIVATE -O2)
host_kernels(sanitized_kernels doubles/emulator/host_kernels.cpp)
target_compile_options(sanitized_kernels PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all -g1)
target_link_options(sanitized_kernels INTERFACE -fsanitize=address,undefined)
set_target_properties(planted_kernels sanitized_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

# Linked ahead of the runtime, these make CPU tensors the device's memory.
test_objects(emulated_device TORCH doubles/device.cpp doubles/flash_attention.cpp)
set(doubles_device emulated_device plain_kernels planted_kernels)
test_objects(doubles_tests TORCH doubles/expert_launches_test.cpp doubles/launch_order_test.cpp
             doubles/launches_test.cpp doubles/proof_test.cpp)
test_objects(rank_model ${rank_model})
test_objects(strict_doubles doubles/strict.cpp)

test_objects(emulator_tests TORCH doubles/emulator/emulator_test.cpp)
test_program(test-kernels emulator_tests job_main doubles emulated_device sanitized_kernels planted_kernels)
mpi_test(kernels 1 sanitizer test-kernels)
# A fiber's frames must stay on its own stack.
set_property(TEST kernels.1 APPEND PROPERTY ENVIRONMENT ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0)

get_target_property(parts tandem-lm LINK_LIBRARIES)
test_program(tandem-lm-emulated strict_doubles doubles ${doubles_device} ${parts})
target_sources(tandem-lm-emulated PRIVATE $<FILTER:$<TARGET_OBJECTS:tandem-lm>,EXCLUDE,pch>)
python_test(examples/test_emulated)
python_test(launch/test_kernels FULL)
target_sources(local_tests PRIVATE runtime/kernels/cubin_cache_test.cpp)

test_program(test-collectives-doubles collectives_tests job_main doubles)
test_program(test-runtime-doubles runtime_tests doubles_tests rank_model test_net job_main doubles ${doubles_device})
test_program(faulty-job-doubles faulty_job test_net doubles ${doubles_device})
foreach(ranks 2 3 4)
  mpi_test(collectives-doubles ${ranks} doubles test-collectives-doubles)
endforeach()
mpi_test(runtime-doubles 2 doubles test-runtime-doubles)
# A third rank changes nothing for these, which are slow on an emulated GPU.
mpi_test(runtime-doubles 3 doubles test-runtime-doubles --gtest_filter=-Attention.*:Fused.*:FusedLayers.*:*FusedExperts.*:Experts.*:Huge*:Kernels.*)
mpi_test(runtime-doubles 4 doubles test-runtime-doubles ${hybrid_tests})
# Here NCCL's calls return ncclInProgress.
set_property(TEST collectives-doubles.3 runtime-doubles.3 runtime-doubles.4 APPEND PROPERTY ENVIRONMENT NCCL_COMM_BLOCKING=0)
