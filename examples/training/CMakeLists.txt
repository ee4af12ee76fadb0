# What the example trainers share. The first library needs no libtorch.
find_package(CLI11 REQUIRED)

add_library(training_settings STATIC event_file.cpp flag_parser.cpp flags.cpp learning_rate.cpp metrics_file.cpp
                                     report.cpp toml_settings.cpp)
tandem_own_target(training_settings)
target_compile_options(training_settings PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(training_settings PUBLIC ..)
target_link_libraries(training_settings PUBLIC tandem::collectives PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)

add_library(training STATIC outputs.cpp run.cpp setup.cpp)
tandem_torch_target(training)
target_link_libraries(training PUBLIC training_settings tandem::runtime)
