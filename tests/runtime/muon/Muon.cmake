tandem_sources(runtime_tests muon_options_test.cpp muon_run.cpp muon_test.cpp)
target_sources(local_tests PRIVATE runtime/muon/matrix_owners_test.cpp)
mpi_test(muon 4 cpu test-runtime --gtest_filter=Muon*)
python_test(examples/test_muon FULL)
