# The optimizers, and access to their state by name.
tandem_sources(tandem_runtime adamw.cpp optimizer.cpp sgd.cpp stock.cpp)
