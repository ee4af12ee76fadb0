# Tests that run under mpirun are compiled once and linked twice: with the real CUDA libraries, and
# with the doubles.

add_library(test_base INTERFACE)
target_include_directories(test_base INTERFACE . "${PROJECT_SOURCE_DIR}/runtime/src"
                                               "${PROJECT_SOURCE_DIR}/runtime/include")
target_link_libraries(test_base INTERFACE tandem_collectives_internal GTest::gmock)

# test_objects(NAME [TORCH] SOURCE...)
function(test_objects name)
  cmake_parse_arguments(ARG TORCH "" "" ${ARGN})
  add_library(${name} OBJECT ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PUBLIC test_base)
  if(ARG_TORCH)
    tandem_torch_target(${name})
    target_link_libraries(${name} PUBLIC tandem::runtime nlohmann_json::nlohmann_json)
  else()
    tandem_own_target(${name})
  endif()
  target_compile_options(${name} PRIVATE -Og)
endfunction()

function(test_program name)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

# mpi_test(NAME RANKS LABEL PROGRAM [ARGUMENT...])
function(mpi_test name ranks label program)
  add_test(NAME ${name}.${ranks} COMMAND "${PROJECT_SOURCE_DIR}/launch/mpirun" -n ${ranks}
                                         $<TARGET_FILE:${program}> --gtest_brief=1 ${ARGN})
  set_tests_properties(${name}.${ranks} PROPERTIES LABELS ${label} TIMEOUT 1800
                       SKIP_RETURN_CODE 77 ENVIRONMENT "TANDEM_MPIRUN=${MPIEXEC_EXECUTABLE}")
  if(label STREQUAL gpu)
    set_tests_properties(${name}.${ranks} PROPERTIES RESOURCE_LOCK gpus)
  endif()
endfunction()

find_program(TANDEM_TEST_PYTHON python HINTS "${PROJECT_SOURCE_DIR}/.venv/bin" NO_DEFAULT_PATH)
if(NOT TANDEM_TEST_PYTHON)
  message(STATUS "Tandem: the end-to-end tests are left out; they need launch/setup --test")
endif()

# A suite spends half its time waiting for jobs to start and end, so suites share the machine. These
# do not: they judge short timeouts or rates, or build in this folder.
set(serial_suites test_benchmarks.full test_doctor.full test_hangs test_http.full test_launch.full
                  test_open_mpi_5.full test_slurm.full)
# These start first, so that no core idles at the end.
set(long_suites test_checkpoint_jobs test_fail_stop test_matrix.full test_resume test_resume.full)

# python_test(SUITE [FULL]): SUITE.py. With FULL, its tests marked `full` run under that label.
function(python_test suite)
  cmake_parse_arguments(ARG FULL "" "" ${ARGN})
  if(NOT TANDEM_TEST_PYTHON)
    return()
  endif()
  cmake_path(GET suite FILENAME name)
  set(pytest "${TANDEM_TEST_PYTHON}" -m pytest -q -p no:cacheprovider "${PROJECT_SOURCE_DIR}/tests/${suite}.py")
  set(properties TIMEOUT 3600 SKIP_RETURN_CODE 5)
  set(environment "TANDEM_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};TANDEM_MPIRUN=${MPIEXEC_EXECUTABLE}")
  add_test(NAME ${name} COMMAND ${pytest} -m "not full")
  set_tests_properties(${name} PROPERTIES LABELS end-to-end ${properties} ENVIRONMENT "${environment}")
  if(ARG_FULL)
    add_test(NAME ${name}.full COMMAND ${pytest} -m full)
    set_tests_properties(${name}.full PROPERTIES LABELS full ${properties} ENVIRONMENT "${environment}")
  endif()
  foreach(test ${name} ${name}.full)
    if(test IN_LIST serial_suites)
      set_tests_properties(${test} PROPERTIES RUN_SERIAL ON)
    elseif(test IN_LIST long_suites)
      set_tests_properties(${test} PROPERTIES COST 1000)
    endif()
  endforeach()
endfunction()

set(rank_model runtime/schedule/launch_order.cpp runtime/schedule/rank_model.cpp)
set(schedule_tests ${rank_model} runtime/schedule/launch_order_test.cpp runtime/schedule/race_checker.cpp
                   runtime/schedule/race_checker_test.cpp
                   runtime/schedule/schedule_test.cpp)
test_objects(local_tests ${schedule_tests} collectives/local_test.cpp)
target_link_libraries(local_tests PUBLIC tandem_plain GTest::gtest_main)
target_compile_options(local_tests PRIVATE -O1)
test_program(test-local local_tests)
add_test(NAME local COMMAND test-local --gtest_brief=1)

test_objects(job_main support/job.cpp)
test_objects(no_doubles support/no_doubles.cpp)
test_objects(collectives_tests collectives/communicator_test.cpp collectives/window_test.cpp)
test_objects(world_job collectives/world_job.cpp)
test_objects(test_net TORCH support/net.cpp)
test_objects(faulty_job TORCH runtime/faulty_job.cpp)
test_objects(
  runtime_tests TORCH
  runtime/device/group_test.cpp
  runtime/kernels/fp8_test.cpp
  runtime/kernels/kernels_test.cpp
  runtime/kernels/rounding_test.cpp
  runtime/nn/attention_test.cpp
  runtime/nn/auxiliary_loss_test.cpp
  runtime/nn/experts_sharded_test.cpp
  runtime/nn/experts_test.cpp
  runtime/nn/fp8_sharded_test.cpp
  runtime/nn/fp8_test.cpp
  runtime/nn/gradient_amax_test.cpp
  runtime/nn/layers_test.cpp
  runtime/nn/lora_test.cpp
  runtime/nn/loss_test.cpp
  runtime/nn/rotary_test.cpp
  runtime/nn/sharded_test.cpp
  runtime/nn/split_attention_test.cpp
  runtime/nn/tiles_test.cpp
  support/tensor_memory.cpp
  support/twins.cpp
  support/watch.cpp)

test_program(test-collectives collectives_tests job_main no_doubles)
test_program(test-runtime runtime_tests test_net job_main no_doubles)
test_program(world-job world_job no_doubles)
test_program(faulty-job faulty_job test_net no_doubles)
foreach(ranks 1 2 3)
  mpi_test(collectives ${ranks} cpu test-collectives)
  mpi_test(runtime ${ranks} cpu test-runtime)
endforeach()
# The fewest ranks that make several groups of several.
set(hybrid_tests --gtest_filter=ProcessGroups.*:AllToAll.*:CollectiveInACall.*:LaunchOrder.*:ExpertBudget.*:SharedDecoder.*:SharedExperts.*:AuxiliaryLoss.*:Split*:ExpertStorage.*:ExpertFiles.*:Training.LossesAndMetricsByPosition*:Sharding.*:FrozenSharding.*:StateStorage.Edits*:StateStorage.Gradients*:Property.* --cases=25)
mpi_test(runtime 4 cpu test-runtime ${hybrid_tests})
mpi_test(collectives 4 cpu test-collectives)
mpi_test(property-long 2 full test-runtime --gtest_filter=Property.* --cases=1000)

if(TANDEM_HAS_CUDA)
  test_objects(gpu_tests TORCH runtime/engine/gpu_test.cpp)
  target_link_libraries(gpu_tests PUBLIC tandem::torch_cuda)
  target_link_libraries(test-runtime PRIVATE gpu_tests)
  foreach(ranks 1 2)
    mpi_test(collectives-gpu ${ranks} gpu test-collectives --device=cuda)
    mpi_test(runtime-gpu ${ranks} gpu test-runtime --device=cuda)
  endforeach()
  include(doubles/Doubles.cmake)
  target_sources(doubles_tests PRIVATE runtime/nn/fp8_launches_test.cpp)
  test_program(world-job-doubles world_job doubles)
  mpi_test(runtime-doubles 1 doubles test-runtime-doubles --gtest_filter=GroupOfOne.*:*RunOnAGpu*:Decoder.*)
endif()

include(Sanitizers.cmake)
include(package/Package.cmake)
include(runtime/checkpoint/Checkpoints.cmake)
include(runtime/data/Data.cmake)
include(runtime/engine/Engine.cmake)
include(runtime/models/Models.cmake)
include(runtime/muon/Muon.cmake)
include(runtime/plan/Plan.cmake)
include(runtime/train/Train.cmake)
include(runtime/vision/Vision.cmake)

python_test(docs/test_manual)
python_test(examples/test_tensorboard)
python_test(launch/test_report)
python_test(benchmarks/test_benchmarks FULL)
python_test(benchmarks/test_verdicts)
python_test(examples/test_tandem_lm)
python_test(examples/test_hugging_face)
python_test(examples/test_families FULL)
python_test(examples/test_lora FULL)
python_test(examples/test_experts FULL)
python_test(examples/test_expert_folders FULL)
python_test(examples/test_long_sequences FULL)
python_test(runtime/test_fail_stop FULL)
python_test(runtime/test_hangs)
python_test(launch/test_launch FULL)
python_test(launch/test_open_mpi_5 FULL)
include(launch/Launch.cmake)
