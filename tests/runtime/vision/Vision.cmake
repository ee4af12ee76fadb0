if(NOT TARGET tandem::vision)
  return()
endif()

test_objects(vision_tests TORCH runtime/vision/image_dataset_test.cpp runtime/vision/resnet_test.cpp
             "${PROJECT_SOURCE_DIR}/examples/images/resnet.cpp")
target_include_directories(vision_tests PRIVATE "${PROJECT_SOURCE_DIR}/examples")
target_link_libraries(vision_tests PUBLIC tandem::vision tandem_vision_libraries)
test_program(test-vision vision_tests job_main no_doubles)
foreach(ranks 1 3)
  mpi_test(vision ${ranks} cpu test-vision)
endforeach()

test_objects(image_probe TORCH runtime/vision/probe.cpp)
target_link_libraries(image_probe PUBLIC tandem::vision nlohmann_json::nlohmann_json)
test_program(image-probe image_probe)

# The parsers once more, under sanitizers.
get_target_property(sources tandem_vision_plain SOURCES)
list(FILTER sources EXCLUDE REGEX "readers/|catalog|transforms")
list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/runtime/")
add_executable(image-mutate ${sources} runtime/vision/mutate.cpp runtime/vision/parsers.cpp)
tandem_own_target(image-mutate)
set_target_properties(image-mutate PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
set(flags -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
target_compile_options(image-mutate PRIVATE ${flags} -Og -g1)
target_compile_definitions(image-mutate PRIVATE _GLIBCXX_ASSERTIONS)
target_link_options(image-mutate PRIVATE ${flags})
target_link_libraries(image-mutate PRIVATE test_base tandem_vision_libraries)

python_test(runtime/vision/test_image_readers)
python_test(runtime/vision/test_image_pixels FULL)
python_test(runtime/vision/test_image_parsers)
python_test(runtime/vision/test_tandem_images FULL)
