# Tandem as others see it: the public headers, the code in the manual, and the installed package.

# The tests build these as projects of their own. This gives clang-tidy their flags.
add_library(projects_for_linters OBJECT EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/embed/main.cpp"
                                                         "${PROJECT_SOURCE_DIR}/examples/minimal/main.cpp")
tandem_own_target(projects_for_linters)
target_link_libraries(projects_for_linters PRIVATE tandem::train)

python_test(package/test_layers)

if(TARGET tandem::vision)
  # Without optimisation, every inline function that it calls leaves a symbol.
  add_library(public_calls STATIC package/public_calls.cpp package/public_calls_models.cpp
                                  package/public_calls_parallel.cpp package/public_calls_train.cpp
                                  package/public_calls_tuning.cpp)
  tandem_own_target(public_calls)
  target_compile_options(public_calls PRIVATE -O0)
  set_target_properties(public_calls PROPERTIES EXPORT_COMPILE_COMMANDS OFF OPTIMIZE_DEPENDENCIES ON)
  target_link_libraries(public_calls PRIVATE tandem::train_vision)
  python_test(package/test_public_calls)
endif()

if(TANDEM_TEST_PYTHON)
  set(code "${CMAKE_CURRENT_BINARY_DIR}/docs_code.cpp")
  add_custom_target(extract-docs-code "${TANDEM_TEST_PYTHON}" "${CMAKE_CURRENT_SOURCE_DIR}/docs/extract.py" "${code}"
                    BYPRODUCTS "${code}" VERBATIM)
  add_library(docs_code OBJECT EXCLUDE_FROM_ALL "${code}")
  tandem_torch_target(docs_code)
  set_target_properties(docs_code PROPERTIES EXPORT_COMPILE_COMMANDS OFF OPTIMIZE_DEPENDENCIES ON)
  # Excerpts leave variables unused, and shadow those of surroundings.h.
  target_compile_options(docs_code PRIVATE -fsyntax-only -w)
  target_include_directories(docs_code PRIVATE .)
  target_link_libraries(docs_code PRIVATE tandem::train)
  add_test(NAME docs-code COMMAND "${CMAKE_COMMAND}" --build "${PROJECT_BINARY_DIR}" --target docs_code)
  set_tests_properties(docs-code PROPERTIES LABELS end-to-end RUN_SERIAL ON)
endif()

if(TANDEM_HAS_CUDA)
  add_executable(uses-nvrtc package/uses_nvrtc.cpp)
  tandem_own_target(uses-nvrtc)
  target_include_directories(uses-nvrtc SYSTEM PRIVATE "${TANDEM_NVRTC_INCLUDE}")
  target_link_libraries(uses-nvrtc PRIVATE tandem::runtime)
  python_test(package/test_nvrtc_builtins)
endif()

if(TANDEM_INSTALL)
  python_test(package/test_package FULL)
  python_test(package/test_readme_trainer)
endif()
python_test(package/test_matrix FULL)
