# The fast layers.
tandem_cpu_loops(src/nn/packing.cpp)
tandem_sources(tandem_runtime attention.cpp attention_routes.cpp layers.cpp loss.cpp node.cpp products.cpp tiles.cpp)
include("${CMAKE_CURRENT_LIST_DIR}/Costs.cmake")
