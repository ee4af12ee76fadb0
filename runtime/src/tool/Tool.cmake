# The commands behind tandem/tool.h. Neither this library nor that header is installed.
if(NOT TARGET tandem::train)
  return()
endif()

add_library(tandem_tool STATIC ${doctor_sources})
tandem_sources(tandem_tool checkpoint.cpp kernels.cpp)
get_target_property(tool_sources tandem_tool SOURCES)
set_source_files_properties(${tool_sources} PROPERTIES UNITY_GROUP tool)
tandem_torch_target(tandem_tool)
target_compile_definitions(tandem_tool PRIVATE "TANDEM_VERSION=\"${PROJECT_VERSION}\"")
target_include_directories(tandem_tool PUBLIC tool PRIVATE src)
target_link_libraries(tandem_tool PUBLIC tandem_runtime
                      PRIVATE tandem_collectives_internal tandem_models tandem_plain tandem_plan tandem_report ${CMAKE_DL_LIBS})
