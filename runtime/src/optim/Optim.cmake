# The optimizers, and access to their state by name.
tandem_sources(tandem_runtime adamw.cpp host_state.cpp named_state.cpp optimizer.cpp pieces.cpp sgd.cpp stock.cpp)
