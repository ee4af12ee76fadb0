find_package(ZLIB REQUIRED)
add_library(shard_bytes STATIC runtime/data/shard_bytes.cpp)
tandem_own_target(shard_bytes)
target_compile_options(shard_bytes PRIVATE -Og)
target_link_libraries(shard_bytes PRIVATE test_base ZLIB::ZLIB)

target_sources(
  local_tests
  PRIVATE runtime/data/cache_test.cpp
          runtime/data/file_stamps_test.cpp
          runtime/data/found_files_test.cpp
          runtime/data/mutation_test.cpp
          runtime/data/other_formats_test.cpp
          runtime/data/parsers.cpp
          runtime/data/s3_account_test.cpp
          runtime/data/s3_signature_test.cpp
          runtime/data/sampler_test.cpp
          runtime/data/tar_test.cpp
          runtime/data/token_files_test.cpp)
target_sources(runtime_tests PRIVATE runtime/data/data_loader_test.cpp runtime/data/selection_test.cpp)
target_link_libraries(local_tests PUBLIC shard_bytes)
target_link_libraries(runtime_tests PUBLIC shard_bytes)

add_executable(loader-job runtime/data/loader_job.cpp)
tandem_torch_target(loader-job)
target_link_libraries(loader-job PRIVATE tandem::runtime ZLIB::ZLIB)
python_test(runtime/data/test_shards)
python_test(examples/test_data)
get_target_property(data_sources tandem_plain SOURCES)
if(data_sources MATCHES curl_remote)
  python_test(runtime/data/test_http FULL)
  python_test(runtime/data/test_s3)
endif()
