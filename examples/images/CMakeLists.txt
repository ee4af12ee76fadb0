if(NOT TARGET tandem::vision)
  return()
endif()

add_executable(tandem-images data.cpp flags.cpp main.cpp resnet.cpp saved_run.cpp)
tandem_torch_target(tandem-images)
target_link_libraries(tandem-images PRIVATE training tandem::vision nlohmann_json::nlohmann_json)
