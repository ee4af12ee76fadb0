# tandem::vision, if its libraries are there.

if(NOT TANDEM_VISION)
  message(STATUS "Tandem: TANDEM_VISION is off, so tandem::vision is left out")
  return()
endif()
find_package(JPEG QUIET)
find_package(PNG QUIET)
find_package(ZLIB QUIET)
find_package(pugixml CONFIG QUIET)
include(CheckCXXSourceCompiles)
if(JPEG_FOUND)
  set(CMAKE_REQUIRED_LIBRARIES JPEG::JPEG)
  check_cxx_source_compiles(
    "#include <cstdio>
     #include <jpeglib.h>
     int main() { jpeg_crop_scanline(nullptr, nullptr, nullptr); return JCS_EXT_RGBX; }"
    TANDEM_JPEG_IS_TURBO)
  unset(CMAKE_REQUIRED_LIBRARIES)
endif()
if(NOT (JPEG_FOUND AND TANDEM_JPEG_IS_TURBO AND PNG_FOUND AND ZLIB_FOUND AND TARGET pugixml::pugixml))
  message(STATUS "Tandem: tandem::vision is left out; it needs libjpeg-turbo, libpng, zlib and pugixml")
  return()
endif()

add_library(tandem_vision_libraries INTERFACE)
target_link_libraries(tandem_vision_libraries INTERFACE JPEG::JPEG PNG::PNG ZLIB::ZLIB pugixml::pugixml
                                                        $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# Decoders, transforms and parsers, which need no libtorch.
add_library(
  tandem_vision_plain STATIC
  src/vision/catalog.cpp
  src/vision/exif.cpp
  src/vision/formats/bytes.cpp
  src/vision/formats/coco.cpp
  src/vision/formats/idx.cpp
  src/vision/formats/mat.cpp
  src/vision/formats/pickle.cpp
  src/vision/formats/table.cpp
  src/vision/formats/voc.cpp
  src/vision/image.cpp
  src/vision/jpeg.cpp
  src/vision/kernels.cpp
  src/vision/plan.cpp
  src/vision/png.cpp
  src/vision/readers/celeba.cpp
  src/vision/readers/cifar.cpp
  src/vision/readers/coco.cpp
  src/vision/readers/detect.cpp
  src/vision/readers/folder.cpp
  src/vision/readers/folder_files.cpp
  src/vision/readers/mnist.cpp
  src/vision/readers/places365.cpp
  src/vision/readers/reader.cpp
  src/vision/readers/shards.cpp
  src/vision/readers/stl10.cpp
  src/vision/readers/svhn.cpp
  src/vision/readers/voc.cpp
  src/vision/render.cpp
  src/vision/transforms.cpp)
tandem_own_target(tandem_vision_plain)
target_include_directories(tandem_vision_plain PRIVATE include src)
target_link_libraries(tandem_vision_plain PRIVATE tandem_collectives_internal tandem_plain tandem_vision_libraries)
# Fused multiply-adds would make crops and pixels depend on the processor.
target_compile_options(tandem_vision_plain PRIVATE -ffp-contract=off)

# The loops over pixels get a second copy for AVX2, which is chosen when the program starts. That is
# too early for ThreadSanitizer.
set(cloned "__attribute__((target_clones(\"avx2\", \"default\")))")
check_cxx_source_compiles("${cloned} int f() { return 0; } int main() { return f(); }" TANDEM_HAS_CLONES)
set_source_files_properties(src/vision/kernels.cpp PROPERTIES COMPILE_OPTIONS -O3)
if(TANDEM_HAS_CLONES AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  set_source_files_properties(src/vision/kernels.cpp PROPERTIES COMPILE_DEFINITIONS TANDEM_CLONES)
endif()

add_library(tandem_vision STATIC src/vision/catalog_source.cpp src/vision/image_dataset.cpp
                                 src/vision/shard_source.cpp)
add_library(tandem::vision ALIAS tandem_vision)
tandem_torch_target(tandem_vision)
target_include_directories(tandem_vision PRIVATE src)
target_link_libraries(tandem_vision PUBLIC tandem_runtime PRIVATE tandem_collectives_internal tandem_vision_plain)
