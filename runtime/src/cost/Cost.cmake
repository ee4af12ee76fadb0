# Predictions of memory and step time, for any model.
tandem_sources(tandem_plain advice.cpp cluster.cpp gpus.cpp memory.cpp profile.cpp remedies.cpp simulator.cpp tape.cpp
               unit_sizes.cpp update_costs.cpp workload.cpp)
