tandem_sources(local_tests config_test.cpp costs_test.cpp families_test.cpp sparse_config_test.cpp)
target_link_libraries(local_tests PUBLIC tandem_models_plain)

tandem_sources(runtime_tests decoder_test.cpp decoder_fp8_test.cpp decoder_options_test.cpp embedding_units_test.cpp
               resnet_test.cpp shared_decoder_test.cpp
               sparse_decoder_test.cpp split_decoder_test.cpp)
target_link_libraries(runtime_tests PUBLIC tandem::models)
# These train the decoder too.
foreach(target doubles_tests gpu_tests)
  if(TARGET ${target})
    target_link_libraries(${target} PUBLIC tandem::models tandem::train)
  endif()
endforeach()
