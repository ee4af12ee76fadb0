test_objects(train_local_tests runtime/train/flags_test.cpp runtime/train/report_test.cpp)
target_link_libraries(train_local_tests PUBLIC tandem_train_plain tandem_plain)
target_link_libraries(test-local PRIVATE train_local_tests)

test_objects(train_tests TORCH runtime/train/ema_test.cpp runtime/train/metrics_test.cpp runtime/train/trainer_test.cpp
             runtime/train/options_test.cpp runtime/train/parallel_test.cpp runtime/train/tuning_test.cpp)
target_link_libraries(train_tests PUBLIC tandem::train)
target_link_libraries(test-runtime PRIVATE train_tests)

if(TANDEM_HAS_CUDA)
  target_link_libraries(test-runtime-doubles PRIVATE train_tests)
  target_sources(doubles_tests PRIVATE runtime/train/gpu_test.cpp)
  set_source_files_properties(runtime/train/gpu_test.cpp PROPERTIES UNITY_GROUP tests_doubles)
endif()

python_test(examples/test_progress)
