find_package(CLI11 REQUIRED)

add_library(tandem_commands OBJECT checkpoint.cpp doctor_training.cpp kernels.cpp)
tandem_torch_target(tandem_commands)
target_include_directories(tandem_commands PRIVATE "${PROJECT_SOURCE_DIR}/runtime/src")
target_link_libraries(tandem_commands PRIVATE tandem::runtime tandem_collectives_internal)

add_library(tandem_doctor OBJECT doctor.cpp doctor_collectives.cpp doctor_folder.cpp doctor_hosts.cpp)
tandem_own_target(tandem_doctor)
target_compile_definitions(tandem_doctor PRIVATE "TANDEM_VERSION=\"${PROJECT_VERSION}\"")
target_compile_options(tandem_doctor PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(tandem_doctor PRIVATE "${PROJECT_SOURCE_DIR}/runtime/src")
target_link_libraries(tandem_doctor PRIVATE tandem_collectives_internal tandem_plain ${CMAKE_DL_LIBS})

add_library(tandem_planner STATIC plan.cpp plan_fused.cpp plan_llama.cpp plan_output.cpp plan_plain.cpp
                                  plan_request.cpp)
tandem_own_target(tandem_planner)
target_compile_options(tandem_planner PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(tandem_planner PUBLIC . "${PROJECT_SOURCE_DIR}/runtime/src")
target_link_libraries(tandem_planner PUBLIC llama_settings tandem_plain PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(tandem main.cpp)
tandem_own_target(tandem)
target_compile_options(tandem PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(tandem PRIVATE tandem_commands tandem_doctor tandem_planner tandem_report tandem::runtime CLI11::CLI11)

add_library(tandem_report STATIC report.cpp report_chart.cpp report_metrics.cpp report_text.cpp report_timeline.cpp)
tandem_own_target(tandem_report)
target_compile_options(tandem_report PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(tandem_report PRIVATE "${PROJECT_SOURCE_DIR}/runtime/src")
target_link_libraries(tandem_report PRIVATE tandem::collectives tandem_plain nlohmann_json::nlohmann_json)
