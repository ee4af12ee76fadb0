# Files, hashing, JSON, safetensors and text.
tandem_sources(tandem_plain checksum.cpp file.cpp json.cpp output_file.cpp safetensors.cpp sha256.cpp)
find_path(TANDEM_XXHASH_INCLUDE xxhash.h REQUIRED)
target_include_directories(tandem_plain PRIVATE "${TANDEM_XXHASH_INCLUDE}")
