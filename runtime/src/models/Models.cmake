# tandem::models: the decoder with its families and folders, and the ResNet.

# Descriptions, files and costs, which need no libtorch.
add_library(tandem_models_plain STATIC)
tandem_own_target(tandem_models_plain)
tandem_sources(tandem_models_plain costs.cpp decoder_config.cpp families.cpp family_fields.cpp hub_cache.cpp
               model_source.cpp operation_list.cpp rope.cpp token_folder.cpp tuned_weights.cpp)
tandem_sources(tandem_models_plain config_json.cpp presets.cpp)
tandem_sources(tandem_models_plain decoder_symbols.cpp embedding_units.cpp listed_operations.cpp)
tandem_sources(tandem_models_plain pretrained_resnet.cpp resnet_config.cpp resnet_tensors.cpp)
target_compile_options(tandem_models_plain PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(tandem_models_plain PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" PRIVATE src)
target_link_libraries(tandem_models_plain PUBLIC tandem_collectives PRIVATE tandem_collectives_internal tandem_plain
                                                                            $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

add_library(tandem_models STATIC)
add_library(tandem::models ALIAS tandem_models)
tandem_torch_target(tandem_models)
tandem_sources(tandem_models adapter.cpp decoder.cpp decoder_loops.cpp expert_layout.cpp load_weights.cpp micro_batch.cpp
               resnet.cpp routing_totals.cpp)
target_include_directories(tandem_models PRIVATE src)
target_link_libraries(tandem_models PUBLIC tandem_runtime tandem_models_plain
                      PRIVATE tandem_collectives_internal tandem_plain $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
