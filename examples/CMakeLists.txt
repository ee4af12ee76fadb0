# The two programs. embed/ and minimal/ are projects of their own.
if(NOT TARGET tandem::train)
  return()
endif()

add_executable(tandem-lm lm/main.cpp)
tandem_torch_target(tandem-lm)
target_link_libraries(tandem-lm PRIVATE tandem::train tandem::models ${CMAKE_DL_LIBS})

if(TARGET tandem::train_vision)
  add_executable(tandem-images images/main.cpp)
  tandem_torch_target(tandem-images)
  target_link_libraries(tandem-images PRIVATE tandem::train_vision tandem::models)
endif()
