find_package(CLI11 REQUIRED)

add_executable(tandem main.cpp plan.cpp)
tandem_own_target(tandem)
# Nearly all of the time to compile these goes into CLI11, which need not be fast.
set_source_files_properties(main.cpp plan.cpp PROPERTIES UNITY_GROUP cli)
target_compile_options(tandem PRIVATE $<$<CONFIG:Release>:-Og>)
target_link_libraries(tandem PRIVATE tandem_tool tandem_train_plain CLI11::CLI11)
