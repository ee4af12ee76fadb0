set(programs loader-wait unit-overhead)
set(libraries tandem::models tandem::train)
if(TARGET tandem::vision)
  list(APPEND programs loader-epochs loader-sources)
  list(APPEND libraries tandem::vision nlohmann_json::nlohmann_json)
endif()

# The programs' files are compiled as one, so that libtorch is parsed once. The program a-b is a call
# of a_b::run, which a_b.cpp defines.
add_library(benchmark_objects OBJECT)
tandem_torch_target(benchmark_objects)
target_link_libraries(benchmark_objects PUBLIC ${libraries})
foreach(program IN LISTS programs)
  string(REPLACE - _ name ${program})
  target_sources(benchmark_objects PRIVATE ${name}.cpp)
  set_source_files_properties(${name}.cpp PROPERTIES UNITY_GROUP benchmark_objects)
  set(main "${CMAKE_CURRENT_BINARY_DIR}/${name}_main.cpp")
  file(CONFIGURE OUTPUT "${main}" CONTENT [[
namespace @name@ { int run(int argc, char** argv); }
int main(int argc, char** argv) { return @name@::run(argc, argv); }
]] @ONLY)
  add_executable(${program} "${main}")
  target_link_libraries(${program} PRIVATE benchmark_objects)
endforeach()

add_library(tensor-bytes MODULE tensor_bytes.cpp)
tandem_own_target(tensor-bytes)
set_target_properties(tensor-bytes PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
