# The fused optimizers.
tandem_sources(tandem_runtime adamw.cpp fused.cpp sgd.cpp)
