# A project of its own: copy this folder anywhere. docs/start.md has the commands.
cmake_minimum_required(VERSION 3.22)
project(Embed LANGUAGES CXX)

# Three ways to get Tandem, of which your project needs one.
if(EMBED_TANDEM_URL)
  include(FetchContent)
  set(EMBED_TANDEM_TAG main CACHE STRING "The branch, tag or commit of Tandem")
  FetchContent_Declare(Tandem GIT_REPOSITORY "${EMBED_TANDEM_URL}" GIT_TAG "${EMBED_TANDEM_TAG}")
  FetchContent_MakeAvailable(Tandem)
elseif(EMBED_TANDEM_FOLDER)
  add_subdirectory("${EMBED_TANDEM_FOLDER}" tandem)
else()
  find_package(Tandem 0.1 REQUIRED)
endif()

add_executable(embed main.cpp)
target_link_libraries(embed PRIVATE tandem::runtime)
