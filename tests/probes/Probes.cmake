# The program through which the benchmarks' scripts time the library's internals. It is built with the
# benchmarks, and so needs nothing from GoogleTest or from tests/CMakeLists.txt.
add_executable(probe)
tandem_sources(probe collective_times.cpp main.cpp step_parts.cpp)
tandem_torch_target(probe)
target_include_directories(probe PRIVATE "${PROJECT_SOURCE_DIR}/runtime/src")
target_link_libraries(probe PRIVATE tandem::models tandem::train tandem_collectives_internal nlohmann_json::nlohmann_json)
