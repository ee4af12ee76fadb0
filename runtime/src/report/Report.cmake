# `tandem report`, which needs no libtorch.
add_library(tandem_report STATIC)
tandem_sources(tandem_report chart.cpp metrics.cpp report.cpp text.cpp timeline.cpp)
tandem_own_target(tandem_report)
target_compile_options(tandem_report PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(tandem_report PRIVATE include src tool)
target_link_libraries(tandem_report PRIVATE tandem_collectives_internal tandem_plain nlohmann_json::nlohmann_json)
