find_package(ZLIB REQUIRED)
add_library(shard_bytes STATIC runtime/data/shard_bytes.cpp)
tandem_own_target(shard_bytes)
target_compile_options(shard_bytes PRIVATE -Og)
target_link_libraries(shard_bytes PRIVATE test_base ZLIB::ZLIB)

tandem_sources(
  local_tests ../io/io_test.cpp cache_test.cpp file_stamps_test.cpp found_files_test.cpp mutation_test.cpp
  other_formats_test.cpp packing_test.cpp parsers.cpp s3_account_test.cpp s3_signature_test.cpp sampler_test.cpp
  tar_test.cpp token_files_test.cpp)
tandem_sources(runtime_tests data_loader_test.cpp packed_loader_test.cpp selection_test.cpp split_loader_test.cpp)
target_link_libraries(local_tests PUBLIC shard_bytes nlohmann_json::nlohmann_json)
target_link_libraries(runtime_tests PUBLIC shard_bytes)

add_executable(loader-job runtime/data/loader_job.cpp)
tandem_torch_target(loader-job)
target_link_libraries(loader-job PRIVATE tandem::runtime ZLIB::ZLIB)
python_test(runtime/data/test_shards)
python_test(examples/test_data)
python_test(examples/test_packing FULL)
if(TANDEM_HAS_REMOTE)
  python_test(runtime/data/test_http FULL)
  python_test(runtime/data/test_s3)
endif()
