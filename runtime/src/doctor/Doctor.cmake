# `tandem doctor`. Tool.cmake compiles these with its own files, so that libtorch is parsed once.
set(doctor_sources collectives.cpp doctor.cpp folder.cpp hosts.cpp kernels.cpp training.cpp)
list(TRANSFORM doctor_sources PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
