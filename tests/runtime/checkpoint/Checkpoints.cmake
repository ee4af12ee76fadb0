target_sources(local_tests PRIVATE runtime/checkpoint/health_test.cpp runtime/checkpoint/manifest_test.cpp
                                   runtime/checkpoint/safetensors_test.cpp)
target_sources(runtime_tests PRIVATE runtime/checkpoint/export_test.cpp runtime/checkpoint/import_test.cpp
                                     runtime/checkpoint/resume_test.cpp runtime/checkpoint/save_test.cpp)
target_sources(runtime_tests PRIVATE runtime/checkpoint/base_test.cpp runtime/checkpoint/best_test.cpp
                                     runtime/checkpoint/offloaded_save_test.cpp runtime/checkpoint/state_options_test.cpp)
target_sources(runtime_tests PRIVATE runtime/checkpoint/experts_test.cpp)
target_sources(local_tests PRIVATE runtime/io/name_patterns_test.cpp)
if(TARGET doubles_tests)
  target_sources(doubles_tests PRIVATE runtime/checkpoint/pinning_test.cpp)
endif()
target_sources(test_net PRIVATE support/trainer.cpp)

# In the test programs, and as a library for LD_PRELOAD.
target_sources(job_main PRIVATE support/disk_faults.cpp)
add_library(disk-faults MODULE support/disk_faults.cpp)
tandem_own_target(disk-faults)
target_include_directories(disk-faults PRIVATE .)
set_target_properties(disk-faults PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

test_objects(checkpoint_job TORCH runtime/checkpoint/checkpoint_job.cpp)
test_program(checkpoint-job checkpoint_job test_net no_doubles)
# Built so that it keeps compiling. It runs only when linked with libFuzzer.
test_objects(fuzz_readers runtime/checkpoint/fuzz_readers.cpp)

python_test(runtime/checkpoint/test_checkpoint_jobs)
python_test(examples/test_resume FULL)
python_test(examples/test_run_guards)
python_test(examples/test_state_options)
python_test(examples/test_instruction_tuning FULL)
python_test(launch/test_tokenize)
