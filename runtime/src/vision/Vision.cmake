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

# The part that needs no libtorch: what reads each sample, and what lists a data set's samples once.
add_library(tandem_vision_plain STATIC)
tandem_sources(
  tandem_vision_plain catalog.cpp exif.cpp formats/coco.cpp formats/table.cpp image.cpp jpeg.cpp kernels.cpp
  plan.cpp png.cpp render.cpp)
tandem_find_webp()
if(TARGET tandem::webp)
  tandem_sources(tandem_vision_plain webp.cpp)
  target_link_libraries(tandem_vision_libraries INTERFACE tandem::webp)
  set(TANDEM_HAS_WEBP ON PARENT_SCOPE)
else()
  message(STATUS "Tandem: WebP images cannot be read; that needs libwebp")
  tandem_sources(tandem_vision_plain webp_absent.cpp)
endif()
add_library(tandem_vision_cold OBJECT)
tandem_sources(
  tandem_vision_cold formats/bytes.cpp formats/idx.cpp formats/mat.cpp formats/pickle.cpp formats/voc.cpp
  readers/celeba.cpp readers/cifar.cpp readers/coco.cpp readers/detect.cpp readers/folder.cpp
  readers/folder_files.cpp readers/mnist.cpp readers/places365.cpp readers/reader.cpp readers/shards.cpp
  readers/stl10.cpp readers/svhn.cpp readers/voc.cpp transforms.cpp)
target_compile_options(tandem_vision_cold PRIVATE $<$<CONFIG:Release>:-O1>)
target_sources(tandem_vision_plain PRIVATE $<TARGET_OBJECTS:tandem_vision_cold>)
foreach(target tandem_vision_plain tandem_vision_cold)
  tandem_own_target(${target})
  target_include_directories(${target} PRIVATE include src)
  target_link_libraries(${target} PRIVATE tandem_collectives_internal tandem_plain tandem_vision_libraries)
  # Fused multiply-adds would make crops and pixels depend on the processor.
  target_compile_options(${target} PRIVATE -ffp-contract=off)
endforeach()

# The loops over pixels get a second copy for AVX2, which is chosen when the program starts. That is
# too early for ThreadSanitizer.
set(cloned "__attribute__((target_clones(\"avx2\", \"default\")))")
check_cxx_source_compiles("${cloned} int f() { return 0; } int main() { return f(); }" TANDEM_HAS_CLONES)
set_source_files_properties(src/vision/kernels.cpp PROPERTIES COMPILE_OPTIONS -O3)
if(TANDEM_HAS_CLONES AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  set_source_files_properties(src/vision/kernels.cpp PROPERTIES COMPILE_DEFINITIONS TANDEM_CLONES)
endif()

add_library(tandem_vision STATIC)
tandem_sources(tandem_vision catalog_source.cpp image_dataset.cpp shard_source.cpp)
add_library(tandem::vision ALIAS tandem_vision)
tandem_torch_target(tandem_vision)
target_include_directories(tandem_vision PRIVATE src)
target_link_libraries(tandem_vision PUBLIC tandem_runtime PRIVATE tandem_collectives_internal tandem_vision_plain)
