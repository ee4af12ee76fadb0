# tandem::train, if its header-only libraries are there; and with tandem::vision, tandem::train_vision.

find_package(CLI11 QUIET)
# Its CMake package would link Debian's shared build, which an installed Tandem would then need.
find_path(TANDEM_TOML_INCLUDE toml++/toml.h)
if(NOT (TARGET CLI11::CLI11 AND TANDEM_TOML_INCLUDE))
  message(STATUS "Tandem: tandem::train and the programs are left out; they need CLI11 and toml++")
  return()
endif()

# Flags, learning rates and reports, which need no libtorch.
add_library(tandem_train_plain STATIC)
tandem_own_target(tandem_train_plain)
tandem_sources(tandem_train_plain console.cpp event_file.cpp flag_parser.cpp flags.cpp learning_rate.cpp
               metrics_file.cpp model_context.cpp report.cpp saved_run.cpp terminal.cpp toml_settings.cpp)
# Nothing here is hot, and most of the time to compile it goes into the two libraries.
target_compile_options(tandem_train_plain PRIVATE $<$<CONFIG:Release>:-Og>)
target_include_directories(tandem_train_plain PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" PRIVATE src)
target_include_directories(tandem_train_plain SYSTEM PRIVATE "${TANDEM_TOML_INCLUDE}")
target_link_libraries(tandem_train_plain PUBLIC tandem_collectives
                      PRIVATE tandem_collectives_internal tandem_plain $<BUILD_INTERFACE:CLI11::CLI11>
                              $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

add_library(tandem_train STATIC)
add_library(tandem::train ALIAS tandem_train)
tandem_torch_target(tandem_train)
tandem_sources(tandem_train data.cpp ema.cpp evaluation.cpp loss.cpp meter.cpp outputs.cpp run.cpp setup.cpp
               step_log.cpp step_probes.cpp token_data.cpp token_flags.cpp token_opener.cpp trainer.cpp)
tandem_sources(tandem_train best_validation.cpp description.cpp option_checks.cpp run_end.cpp tuning.cpp)
tandem_sources(tandem_train decoder_run.cpp run_resume.cpp split_loss.cpp)
target_include_directories(tandem_train PRIVATE src)
target_link_libraries(tandem_train PUBLIC tandem_train_plain tandem_models tandem_runtime PRIVATE tandem_collectives_internal)

if(NOT TARGET tandem_vision)
  return()
endif()
add_library(tandem_train_vision STATIC)
add_library(tandem::train_vision ALIAS tandem_train_vision)
tandem_torch_target(tandem_train_vision)
tandem_sources(tandem_train_vision image_data.cpp)
target_include_directories(tandem_train_vision PRIVATE src)
target_link_libraries(tandem_train_vision PUBLIC tandem_train tandem_vision
                      PRIVATE tandem_plain $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
