# Predictions of memory and step time, for any model.
tandem_sources(tandem_plain advice.cpp candidates.cpp cluster.cpp gpus.cpp memory.cpp profile.cpp remedies.cpp
               simulated_update.cpp simulator.cpp tape.cpp unit_sizes.cpp update_costs.cpp workload.cpp)
