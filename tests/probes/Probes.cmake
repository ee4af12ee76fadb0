# The programs through which the benchmarks' scripts time the library's internals. They are built with
# the benchmarks, and so need nothing from GoogleTest or from tests/CMakeLists.txt.
benchmark_programs(probe_objects collective-times step-parts)
target_include_directories(probe_objects PRIVATE "${PROJECT_SOURCE_DIR}/runtime/src")
target_link_libraries(probe_objects PUBLIC tandem::models tandem::train
                      PRIVATE tandem_collectives_internal nlohmann_json::nlohmann_json)
