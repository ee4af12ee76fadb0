# The fast layers.
tandem_cpu_loops(src/nn/packing.cpp)
tandem_sources(tandem_runtime adapters.cpp attention.cpp attention_routes.cpp fp8_products.cpp gradient_amax.cpp
               layers.cpp lora.cpp loss.cpp matrix_run.cpp modules.cpp node.cpp products.cpp rotary.cpp
               scaled_product.cpp tiles.cpp)
include("${CMAKE_CURRENT_LIST_DIR}/Costs.cmake")
