# benchmark_programs(OBJECTS PROGRAM...): the program a-b is a call of a_b::run, which a_b.cpp beside the
# calling list defines. The files are compiled as one, into the library OBJECTS, so that libtorch is parsed once.
function(benchmark_programs objects)
  add_library(${objects} OBJECT)
  tandem_torch_target(${objects})
  foreach(program IN LISTS ARGN)
    string(REPLACE - _ name ${program})
    tandem_sources(${objects} ${name}.cpp)
    set_source_files_properties("${CMAKE_CURRENT_LIST_DIR}/${name}.cpp" PROPERTIES UNITY_GROUP ${objects})
    set(main "${CMAKE_CURRENT_BINARY_DIR}/${name}_main.cpp")
    file(CONFIGURE OUTPUT "${main}" CONTENT [[
namespace @name@ { int run(int argc, char** argv); }
int main(int argc, char** argv) { return @name@::run(argc, argv); }
]] @ONLY)
    add_executable(${program} "${main}")
    target_link_libraries(${program} PRIVATE ${objects})
  endforeach()
endfunction()

set(programs loader-wait unit-overhead)
set(libraries tandem::models tandem::train)
if(TARGET tandem::vision)
  list(APPEND programs loader-epochs loader-sources)
  list(APPEND libraries tandem::vision nlohmann_json::nlohmann_json)
endif()
benchmark_programs(benchmark_objects ${programs})
target_link_libraries(benchmark_objects PUBLIC ${libraries})

add_library(tensor-bytes MODULE tensor_bytes.cpp)
tandem_own_target(tensor-bytes)
set_target_properties(tensor-bytes PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
