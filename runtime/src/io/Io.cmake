# Files, hashing, JSON, safetensors and text.

# The files of tandem_plain that no step or sample waits for, which -O3 would only make slow to build.
add_library(tandem_cold OBJECT)
tandem_own_target(tandem_cold)
target_include_directories(tandem_cold PRIVATE include src)
target_link_libraries(tandem_cold PRIVATE tandem_collectives_internal nlohmann_json::nlohmann_json)
target_compile_options(tandem_cold PRIVATE $<$<CONFIG:Release>:-O1>)
target_sources(tandem_plain PRIVATE $<TARGET_OBJECTS:tandem_cold>)

tandem_sources(tandem_cold json.cpp name_patterns.cpp output_file.cpp safetensors.cpp sha256.cpp)
tandem_sources(tandem_plain checksum.cpp file.cpp)
find_path(TANDEM_XXHASH_INCLUDE xxhash.h REQUIRED)
target_include_directories(tandem_plain PRIVATE "${TANDEM_XXHASH_INCLUDE}")
