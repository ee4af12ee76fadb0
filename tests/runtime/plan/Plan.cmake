tandem_sources(local_tests advice_test.cpp cost_files_test.cpp rates_test.cpp simulator_test.cpp)
target_link_libraries(local_tests PUBLIC tandem_plan)

test_objects(plan_tests TORCH runtime/plan/memory_test.cpp runtime/plan/own_model_test.cpp support/tensor_memory.cpp)
target_link_libraries(plan_tests PUBLIC tandem::models tandem_plan)
test_program(test-plan plan_tests job_main no_doubles)
mpi_test(plan 2 cpu test-plan)
foreach(ranks 1 2 3 4)
  mpi_test(plan-grid ${ranks} full test-plan --cases=50)
endforeach()

python_test(runtime/plan/test_plan FULL)
python_test(runtime/plan/test_plan_options FULL)
python_test(runtime/plan/test_plan_groups)
