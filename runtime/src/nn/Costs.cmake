# What the layers, and libtorch's own operations, cost. These need no libtorch.
tandem_sources(tandem_plain attention_costs.cpp fp8_costs.cpp layer_costs.cpp libtorch_costs.cpp product_costs.cpp
               row_costs.cpp expert_costs.cpp plain_expert_costs.cpp)
