# `collectives`, the schedule and their tests once more, under each sanitizer.

get_target_property(sources tandem_collectives SOURCES)
list(FILTER sources EXCLUDE REGEX "src/cuda/")
list(APPEND sources src/cuda/absent.cpp)
list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/collectives/")
get_target_property(schedule tandem_plain SOURCES)
list(FILTER schedule INCLUDE REGEX "src/schedule/")

foreach(sanitizer thread address)
  set(program test-${sanitizer}-sanitizer)
  set(flags -fsanitize=${sanitizer})
  if(sanitizer STREQUAL address)
    list(APPEND flags -fsanitize=undefined -fno-sanitize-recover=all)
  endif()
  add_executable(${program} ${sources} ${schedule} ${schedule_tests} collectives/communicator_test.cpp
                            collectives/local_test.cpp collectives/window_test.cpp support/job.cpp support/no_doubles.cpp)
  set(left_out More/*)
  if(sanitizer STREQUAL thread)
    target_sources(${program} PRIVATE support/mpi_order.cpp)
    # These take minutes here, and have no threads that the others lack.
    string(APPEND left_out ":First/*:LaunchOrder.*:EachKindOfWait/*:*SeveralWindows")
  endif()
  tandem_own_target(${program})
  set_target_properties(${program} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(${program} PRIVATE ${flags} -Og -g1)
  target_link_options(${program} PRIVATE ${flags})
  target_include_directories(${program} PRIVATE $<TARGET_PROPERTY:test_base,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(${program} PRIVATE MPI::MPI_CXX Threads::Threads spdlog::spdlog GTest::gmock)

  mpi_test(${sanitizer}-sanitizer 2 sanitizer ${program} --gtest_filter=-${left_out})
  # Open MPI never frees what it allocates at start-up.
  set_property(TEST ${sanitizer}-sanitizer.2 APPEND PROPERTY ENVIRONMENT ASAN_OPTIONS=detect_leaks=0
               "TSAN_OPTIONS=suppressions='${CMAKE_CURRENT_SOURCE_DIR}/support/open-mpi.tsan'")
endforeach()
