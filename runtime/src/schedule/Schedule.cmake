# The order of gathers and reductions, without tensors.
tandem_sources(tandem_plain call_order.cpp layout.cpp matrix_owners.cpp memory_profile.cpp schedule.cpp)
