find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

# Test code is not optimised, since it compiles for longer than it runs.
function(lockstep_test_code)
  foreach(target IN LISTS ARGN)
    lockstep_configure(${target})
    target_compile_options(${target} PRIVATE -O0)
    target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/tests" "${PROJECT_SOURCE_DIR}/examples")
    target_link_libraries(${target} PRIVATE lockstep::lockstep GTest::gtest)
  endforeach()
endfunction()

# LibTorch's headers are slow, so there are few programs.
add_library(test_support OBJECT support/testing.cpp)
add_executable(lockstep_tests
  core/exact_sum_test.cpp core/safetensors_test.cpp core/tensor_tree_test.cpp core/weights_test.cpp
  distributed/collectives_test.cpp distributed/data_parallel_test.cpp distributed/optimizers_test.cpp
  distributed/placement_test.cpp distributed/startup_test.cpp distributed/torch_optimizers_test.cpp
  distributed/yield_test.cpp
  kernels/fusions_test.cpp kernels/gradient_loan_test.cpp kernels/images_test.cpp kernels/matmul_test.cpp
  kernels/sequences_test.cpp
  engine/any_batch_test.cpp engine/data_test.cpp engine/dataflow_test.cpp engine/engine_test.cpp
  engine/sampling_test.cpp engine/supervised_test.cpp
  handlers/checkpointer_test.cpp handlers/profilers_test.cpp
  handlers/progress_test.cpp)
add_executable(scenario scenarios/scenario.cpp)
add_executable(resumable scenarios/resumable.cpp)
add_executable(gpt_logits scenarios/gpt_logits.cpp)
add_executable(exported_job scenarios/custom_operators.cpp scenarios/exported_job.cpp)
add_executable(data_job scenarios/data_job.cpp)
add_executable(guest scenarios/guest.cpp)
add_executable(released_program compatibility/released_program.cpp)
lockstep_test_code(test_support lockstep_tests scenario resumable gpt_logits data_job exported_job guest released_program)
target_compile_definitions(lockstep_tests PRIVATE LOCKSTEP_WITH_KERNELS=$<BOOL:${LOCKSTEP_WITH_KERNELS}>)
target_link_libraries(data_job PRIVATE nlohmann_json::nlohmann_json)
target_link_libraries(gpt_logits PRIVATE gpt)
target_link_libraries(lockstep_tests PRIVATE test_support nlohmann_json::nlohmann_json)

if(LOCKSTEP_WITH_MPI)
  add_executable(mpi_host scenarios/mpi_host.cpp)
  lockstep_test_code(mpi_host)
  target_link_libraries(mpi_host PRIVATE MPI::MPI_CXX)
endif()

add_subdirectory(docs)
add_subdirectory(handlers)
add_subdirectory(ignite)
add_subdirectory(loggers)

# Only compiled here. scripts/fuzz.sh links them, with Clang.
add_library(fuzz_readers OBJECT fuzz/exported_model.cpp fuzz/job_file.cpp fuzz/readers.cpp)
set_source_files_properties(fuzz/exported_model.cpp fuzz/job_file.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
lockstep_configure(fuzz_readers)
target_compile_options(fuzz_readers PRIVATE -O0)
target_link_libraries(fuzz_readers PRIVATE lockstep::core nlohmann_json::nlohmann_json ZLIB::ZLIB)

function(lockstep_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 900 ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
endfunction()

set(gtest $<TARGET_FILE:lockstep_tests> --gtest_brief=1 --timeout 60)
set(launch $<TARGET_FILE:lockstep_cli> launch -n)
set(mpirun ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe --bind-to none -np)

lockstep_test(unit ${gtest} --gtest_filter=-Ranks*:Operators*:Exact.*)
if(LOCKSTEP_WITH_KERNELS)
  function(operators_test choice threads)
    lockstep_test(operators.${choice}.${threads} ${CMAKE_COMMAND} -E env LOCKSTEP_OPERATORS=${choice}
      OMP_NUM_THREADS=${threads} MKL_DYNAMIC=false ${gtest} --gtest_filter=Operators*)
  endfunction()
  lockstep_test(operators.libtorch ${CMAKE_COMMAND} -E env LOCKSTEP_OPERATORS=libtorch ONEDNN_MAX_CPU_ISA=AVX2
    ${gtest} --gtest_filter=OperatorsConvolution.IsRightForAStrided*)
  operators_test(avx2 1)
  operators_test(avx2 4)
  foreach(threads 1 4)
    operators_test(avx512 ${threads})
    set_tests_properties(operators.avx512.${threads} PROPERTIES SKIP_REGULAR_EXPRESSION "processor has no AVX-512")
  endforeach()
endif()

include(Routes.cmake)
add_subdirectory(gpu)
add_subdirectory(torch_internals)

# Whole jobs, seen from outside. They are the longest suites, so their cost starts them first.
function(job_suite name file marks)
  if(NOT LOCKSTEP_WITH_MPI)
    set(selection -k "not mpi")
  endif()
  set(python ${Python3_EXECUTABLE})
  if(file IN_LIST need_job_packages)
    set(python sh -c "exec \"\${LOCKSTEP_PYTHON:?is set by ./run test}\" \"$@\"" python)
    set(labels LABELS slow)
  endif()
  lockstep_test(${name} ${python} -m pytest -m "${marks}" ${selection} "${file}")
  set_tests_properties(${name} PROPERTIES ${labels} SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in " ${ARGN})
  # UCX's hooks nearly double a process's start. The MPI host and the Ranks* suites under mpirun keep them.
  if(NOT name STREQUAL "jobs.mpi_host")
    set_tests_properties(${name} PROPERTIES ENVIRONMENT UCX_MEM_EVENTS=no)
  endif()
endfunction()

file(GLOB_RECURSE job_tests CONFIGURE_DEPENDS test_*.py)
file(GLOB need_job_packages jobs/test_*.py data/test_vision.py)
list(FILTER job_tests EXCLUDE REGEX "/packaging/test_(wheel|conda)\\.py$")  # ./run test wheel and conda run them.
if(NOT LOCKSTEP_WITH_MPI)
  list(FILTER job_tests EXCLUDE REGEX "test_mpi_host\\.py$")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${job_tests})
foreach(file IN LISTS job_tests)
  cmake_path(GET file STEM name)
  string(REPLACE "test_" "jobs." name ${name})
  job_suite(${name} "${file}" "not alone" COST 100)
  file(STRINGS "${file}" marked REGEX "pytest.mark.alone")
  if(marked)
    job_suite(${name}.alone "${file}" alone RUN_SERIAL ON COST 1000)
    set_property(TEST ${name}.alone PROPERTY LABELS alone slow)
  endif()
endforeach()

# What `./run test` leaves out without --all, besides the suites that run alone.
get_property(slow DIRECTORY PROPERTY TESTS)
set(slow_jobs "combinations|elastic|exact|exported_training|failures|hosts|identity|mpi_host|packaging|shards")
string(APPEND slow_jobs "|trackers|train_")
set(slow_ranks ".*\\.6|.*rank_ordered|exact\\.(gloo|nodes)|gloo\\.(17|under_mpirun)|nodes\\.abaab")
list(FILTER slow INCLUDE REGEX "^jobs\\.(${slow_jobs})|^ranks\\.(${slow_ranks})$")
set_property(TEST ${slow} APPEND PROPERTY LABELS slow)

# What the tests need built, and the quick ones. A new target is in both until it is named here.
get_property(needed GLOBAL PROPERTY LOCKSTEP_TARGETS)
list(FILTER needed EXCLUDE REGEX "^bench_")
add_custom_target(test_programs)
add_dependencies(test_programs ${needed})
list(REMOVE_ITEM needed fuzz_readers gpt gpt_logits lockstep_job logged_run mpi_host simulated_job surrogate train_gpt)
add_custom_target(quick_test_programs)
add_dependencies(quick_test_programs ${needed})
