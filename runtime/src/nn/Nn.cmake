# The fast layers.
tandem_cpu_loops(src/nn/packing.cpp)
target_sources(tandem_runtime PRIVATE src/nn/attention.cpp src/nn/attention_routes.cpp src/nn/layers.cpp src/nn/loss.cpp
                                      src/nn/node.cpp src/nn/products.cpp src/nn/tiles.cpp)
