# Predictions of memory and step time, for any workload.
tandem_sources(tandem_plain cluster.cpp gpus.cpp memory.cpp simulator.cpp workload.cpp)
