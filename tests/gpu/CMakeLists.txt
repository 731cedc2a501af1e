add_library(simulated_gpu OBJECT
  ../simulated_gpu/attention.cpp ../simulated_gpu/autocast.cpp ../simulated_gpu/device.cpp ../simulated_gpu/memory.cpp
  ../simulated_gpu/nccl.cpp ../simulated_gpu/operators.cpp ../simulated_gpu/recurrent.cpp ../simulated_gpu/rounding.cpp
  ../simulated_gpu/streams.cpp)
add_library(any_device_tests OBJECT
  ../any_device/defaults_test.cpp ../any_device/exact_test.cpp ../any_device/exported_model_test.cpp
  ../any_device/frozen_weights_test.cpp ../any_device/identity_test.cpp ../any_device/images_test.cpp
  ../any_device/messages_test.cpp ../any_device/output_layer_test.cpp ../any_device/overlap_test.cpp
  ../any_device/packing_test.cpp ../any_device/recompute_test.cpp ../any_device/sharded_checkpoints_test.cpp
  ../any_device/sharding_test.cpp ../any_device/sync_batch_norm_test.cpp ../any_device/training_test.cpp
  ../any_device/unusual_models_test.cpp ../any_device/update_rules_test.cpp ../any_device/validation_stop_test.cpp
  ../any_device/weighting_test.cpp ../handlers/metrics_test.cpp)
lockstep_test_code(simulated_gpu any_device_tests)
target_compile_definitions(any_device_tests PRIVATE LOCKSTEP_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
target_link_libraries(lockstep_tests PRIVATE simulated_gpu any_device_tests)
target_link_libraries(exported_job PRIVATE simulated_gpu)

add_executable(gpu_tests collectives_test.cpp gpu_testing.cpp host_copy_test.cpp memory_test.cpp simulation_test.cpp
  step_test.cpp streams_test.cpp)
add_executable(gpu_scenario ../scenarios/gpu_models.cpp ../scenarios/gpu_scenario.cpp)
lockstep_test_code(gpu_tests gpu_scenario)
target_link_libraries(gpu_tests PRIVATE test_support any_device_tests simulated_gpu)
target_link_libraries(gpu_scenario PRIVATE simulated_gpu)

# The example's own object code, with the simulated GPU linked in.
lockstep_program(simulated_train_images $<TARGET_OBJECTS:train_images>)
get_target_property(libraries train_images LINK_LIBRARIES)
target_link_libraries(simulated_train_images PRIVATE simulated_gpu ${libraries})
add_dependencies(simulated_train_images train_images)

# The same for `lockstep train`. It starts its ranks by their program's name, so it has a folder of its own.
lockstep_program(simulated_job $<TARGET_OBJECTS:lockstep_job>)
get_target_property(libraries lockstep_job LINK_LIBRARIES)
target_link_libraries(simulated_job PRIVATE simulated_gpu ${libraries})
add_dependencies(simulated_job lockstep_job)
set(folder "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/simulated")
set_target_properties(simulated_job PROPERTIES OUTPUT_NAME lockstep-job RUNTIME_OUTPUT_DIRECTORY "${folder}")
file(MAKE_DIRECTORY "${folder}")
file(CREATE_LINK ../lockstep "${folder}/lockstep" SYMBOLIC)

add_custom_target(gpu_check)
add_dependencies(gpu_check gpu_tests gpu_scenario simulated_job simulated_train_images train_images bench_training)

# It reports itself as skipped where there is no GPU.
set(gpu_tests $<TARGET_FILE:gpu_tests> --gtest_brief=1 --timeout 60)
lockstep_test(gpu.real ${gpu_tests})
set_tests_properties(gpu.real PROPERTIES SKIP_RETURN_CODE 77)

function(simulated_test name gpus)
  lockstep_test(gpu.simulated.${name} ${CMAKE_COMMAND} -E env SIMULATED_GPUS=${gpus} ${ARGN})
endfunction()

# Routes.cmake explains the groups of suites. Gloo and MPI both take a GPU's tensors through the host.
set(but_the_loop --gtest_filter=Gpu*:Ranks*-${loop_suites})
set(transfers --gtest_filter=Gpu*:${collective_suites}:RanksOverlap.*:RanksTraining.*)
set(using "and shared memory, using simulated")
simulated_test(nccl.1 1 ${gpu_tests} --expect "1 rank, over nccl, using simulated")
simulated_test(nccl.3 4 ${launch} 3 ${gpu_tests} --expect "3 ranks, over nccl ${using}")
simulated_test(gloo.3 2 ${launch} 3 ${gpu_tests} ${but_the_loop} --backend gloo
  --expect "3 ranks, over gloo ${using}")
simulated_test(nccl.nodes 4 ${launch} 4 ${on_nodes} abab ${gpu_tests}
  --gtest_filter=RanksShard* --expect "4 ranks on 2 nodes, over nccl ${using}")
simulated_test(nccl.exact 4 ${launch} 3 ${gpu_tests} --gtest_filter=Exact.* --exact 3
  --expect "3 ranks, over nccl ${using}, in exact pieces of 3")
if(LOCKSTEP_WITH_MPI)
  simulated_test(nccl.under_mpirun 2 ${mpirun} 2 ${gpu_tests} ${transfers} --no-shared-memory
    --expect "2 ranks, over nccl, using simulated")
  simulated_test(mpi.2 2 ${mpirun} 2 ${gpu_tests} ${transfers} --backend mpi
    --expect "2 ranks, over mpi ${using}")
endif()
