add_library(llama_settings STATIC config.cpp cost.cpp flags.cpp model_files.cpp model_source.cpp token_folder.cpp)
tandem_own_target(llama_settings)
target_compile_options(llama_settings PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(llama_settings PUBLIC .)
target_link_libraries(llama_settings PUBLIC training_settings PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

add_library(llama STATIC data.cpp inference.cpp model.cpp setup.cpp)
tandem_torch_target(llama)
target_link_libraries(llama PUBLIC llama_settings training)

add_executable(tandem-lm main.cpp)
tandem_torch_target(tandem-lm)
target_link_libraries(tandem-lm PRIVATE llama)
