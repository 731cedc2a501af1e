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
  kernels/gradient_loan_test.cpp kernels/images_test.cpp kernels/matmul_test.cpp kernels/sequences_test.cpp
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
add_library(fuzz_readers OBJECT fuzz/exported_model.cpp fuzz/readers.cpp)
set_source_files_properties(fuzz/exported_model.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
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
  operators_test(onednn 1)
  operators_test(avx2 1)
  operators_test(avx2 4)
  foreach(threads 1 4)
    operators_test(avx512 ${threads})
    set_tests_properties(operators.avx512.${threads} PROPERTIES SKIP_REGULAR_EXPRESSION "processor has no AVX-512")
  endforeach()
endif()

# The suites named Ranks*, on every back end at 1, 2 and 3 ranks.
set(suites ${gtest} --gtest_filter=Ranks*)
set(backends gloo)
set(start_gloo ${launch})
if(LOCKSTEP_WITH_MPI)
  list(APPEND backends mpi)
  set(start_mpi ${mpirun})
  lockstep_test(ranks.gloo.under_mpirun ${mpirun} 2 ${suites} --backend gloo --no-shared-memory
    --expect "2 ranks, over gloo")
endif()
foreach(backend IN LISTS backends)
  lockstep_test(ranks.${backend}.1 ${start_${backend}} 1 ${suites} --expect "1 rank, over ${backend}")
  foreach(count 2 3)
    lockstep_test(ranks.${backend}.${count} ${start_${backend}} ${count} ${suites} --no-shared-memory
      --expect "${count} ranks, over ${backend}")
    lockstep_test(ranks.${backend}.${count}.shared_memory ${start_${backend}} ${count} ${suites}
      --expect "${count} ranks, over ${backend} and shared memory")
  endforeach()
endforeach()

# The route that GPUs take, through ATen's operators, on CPU tensors.
foreach(count 1 3)
  lockstep_test(ranks.aten.${count} ${CMAKE_COMMAND} -E env LOCKSTEP_UPDATE=aten ${launch} ${count} ${suites}
    --expect-aten)
endforeach()

# Two levels, on nodes of unequal sizes, whose ranks are consecutive or not.
foreach(nodes aaab abaab)
  string(LENGTH ${nodes} count)
  lockstep_test(ranks.nodes.${nodes} ${launch} ${count} ${CMAKE_CURRENT_SOURCE_DIR}/support/on_nodes.sh ${nodes}
    ${suites} --expect "${count} ranks on 2 nodes, over gloo and shared memory")
endforeach()

# Sharding within a node needs nodes of one size.
foreach(backend IN LISTS backends)
  lockstep_test(ranks.${backend}.equal_nodes ${start_${backend}} 4 ${CMAKE_CURRENT_SOURCE_DIR}/support/on_nodes.sh abab
    ${gtest} --gtest_filter=RanksShard* --expect "4 ranks on 2 nodes, over ${backend} and shared memory")
endforeach()

# Exact mode: in shared memory, over each back end alone, and on two nodes.
set(exact ${gtest} --gtest_filter=Exact.* --exact 3)
set(in_pieces "in exact pieces of 3")
lockstep_test(ranks.exact.shared_memory ${launch} 3 ${exact} --expect "3 ranks, over gloo and shared memory, ${in_pieces}")
foreach(backend IN LISTS backends)
  lockstep_test(ranks.exact.${backend} ${start_${backend}} 2 ${exact} --no-shared-memory
    --expect "2 ranks, over ${backend}, ${in_pieces}")
endforeach()
lockstep_test(ranks.exact.nodes ${launch} 4 ${CMAKE_CURRENT_SOURCE_DIR}/support/on_nodes.sh abab ${exact}
  --expect "4 ranks on 2 nodes, over gloo and shared memory, ${in_pieces}")

# The collectives alone, on the other routes between ranks. Three nodes and six ranks are no powers of two.
set(collectives ${gtest}
  --gtest_filter=RanksAllReduce*:RanksAsync*:RanksBroadcast*:RanksG*:RanksMessages*:RanksOverlap*:RanksReduce*:RanksSca*)
foreach(backend IN LISTS backends)
  set(on_nodes ${start_${backend}} 5 ${CMAKE_CURRENT_SOURCE_DIR}/support/on_nodes.sh abaca ${collectives}
    --expect "5 ranks on 3 nodes, over ${backend} and shared memory")
  lockstep_test(ranks.${backend}.nodes ${on_nodes})
  lockstep_test(ranks.${backend}.nodes.rank_ordered ${on_nodes} --rank-ordered)
  lockstep_test(ranks.${backend}.3.rank_ordered ${start_${backend}} 3 ${collectives} --no-shared-memory --rank-ordered
    --expect "3 ranks, over ${backend}")
  lockstep_test(ranks.${backend}.6 ${start_${backend}} 6 ${collectives} --no-shared-memory
    --expect "6 ranks, over ${backend}")
endforeach()

# From this size on, Gloo connects two ranks only when they first talk.
lockstep_test(ranks.gloo.17 ${launch} 17 ${CMAKE_CURRENT_SOURCE_DIR}/support/on_nodes.sh aaaabbbbccccddeee ${gtest}
  --gtest_filter=RanksGather*:RanksGroups*:RanksMessages*:RanksReduceScatter*
  --expect "17 ranks on 5 nodes, over gloo and shared memory")
lockstep_test(ranks.metrics.8 ${launch} 8 ${gtest} --gtest_filter=RanksMetrics*)

add_subdirectory(gpu)

# Whole jobs, seen from outside. They are the longest suites, so their cost starts them first.
function(job_suite name file marks)
  if(NOT LOCKSTEP_WITH_MPI)
    set(selection -k "not mpi")
  endif()
  set(python ${Python3_EXECUTABLE})
  if(name STREQUAL "jobs.vision")
    set(python sh -c "exec \"\${VISION_PYTHON:?is set by ./run test}\" \"$@\"" python)
  endif()
  lockstep_test(${name} ${python} -m pytest -m "${marks}" ${selection} "${file}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in " ${ARGN})
  # UCX's hooks nearly double a process's start. The MPI host and the Ranks* suites under mpirun keep them.
  if(NOT name STREQUAL "jobs.mpi_host")
    set_tests_properties(${name} PROPERTIES ENVIRONMENT UCX_MEM_EVENTS=no)
  endif()
endfunction()

file(GLOB_RECURSE job_tests CONFIGURE_DEPENDS test_*.py)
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
  endif()
endforeach()

# What `./run test` leaves out without --all.
get_property(slow DIRECTORY PROPERTY TESTS)
list(FILTER slow INCLUDE REGEX
  "\\.alone$|^jobs\\.(combinations|elastic|exact|exported_training|failures|finetune_|hosts|mpi_host|packaging|shards|trackers|train_|vision)|^ranks\\.(gloo\\.(2|17|under_mpirun)|.*\\.6|.*rank_ordered|nodes\\.abaab|exact\\.(gloo|nodes))$")
set_tests_properties(${slow} PROPERTIES LABELS slow)
