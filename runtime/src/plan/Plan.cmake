# `tandem plan`.
add_library(tandem_plan STATIC)
tandem_own_target(tandem_plan)
tandem_sources(tandem_plan output.cpp plan.cpp)
target_compile_options(tandem_plan PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(tandem_plan PUBLIC tool PRIVATE src)
target_link_libraries(tandem_plan PUBLIC tandem_models_plain PRIVATE tandem_plain nlohmann_json::nlohmann_json)
