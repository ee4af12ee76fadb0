# The fast layers.
tandem_cpu_loops(src/nn/packing.cpp)
tandem_sources(tandem_runtime adapters.cpp attention.cpp attention_routes.cpp auxiliary_loss.cpp expert_checks.cpp
               expert_exchange.cpp expert_module.cpp expert_steps.cpp experts.cpp fp8_products.cpp gradient_amax.cpp
               grouped_products.cpp layers.cpp lora.cpp loss.cpp matrix_run.cpp modules.cpp node.cpp norm.cpp
               plain_experts.cpp products.cpp rotary.cpp scaled_product.cpp split_attention.cpp tiles.cpp)
include("${CMAKE_CURRENT_LIST_DIR}/Costs.cmake")
