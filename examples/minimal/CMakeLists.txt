# A project of its own: copy this folder anywhere. embed/ shows the other ways to get Tandem.
cmake_minimum_required(VERSION 3.22)
project(Minimal LANGUAGES CXX)

find_package(Tandem 0.1 REQUIRED COMPONENTS train)

add_executable(minimal main.cpp)
target_link_libraries(minimal PRIVATE tandem::train)
