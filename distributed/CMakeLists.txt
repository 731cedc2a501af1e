lockstep_layer(distributed
  call.cpp data_parallel.cpp differentiable.cpp dispatch.cpp executor.cpp group.cpp job.cpp options.cpp run.cpp
  scope.cpp shared_tensor.cpp world.cpp world_tensors.cpp
  backends/collectives.cpp backends/gloo.cpp backends/network.cpp backends/reduce_kernel.cpp
  backends/shared_memory.cpp backends/shared_regions.cpp backends/through_host.cpp backends/two_level.cpp
  gpu/fault_handler.cpp gpu/nccl_collectives.cpp gpu/nccl_link.cpp gpu/placement.cpp
  operators/batch_norm.cpp operators/gradient_loan.cpp
  optim/adamw.cpp optim/fused_update.cpp optim/optimizer.cpp optim/sgd.cpp optim/sharded_optimizer.cpp
  optim/sharded_state.cpp optim/torch_optimizer.cpp optim/torch_state.cpp optim/update_kernels.cpp
  parallel/bucket_traffic.cpp parallel/buckets.cpp parallel/buffers.cpp parallel/figure.cpp parallel/gradient_norm.cpp
  parallel/gradient_reads.cpp parallel/gradient_sum.cpp parallel/intake.cpp parallel/model_check.cpp parallel/reducer.cpp
  parallel/replica_check.cpp parallel/stray_leaves.cpp parallel/tally.cpp
  startup/cores.cpp startup/launch_info.cpp startup/meeting.cpp startup/process_setup.cpp startup/processes.cpp
  startup/rendezvous.cpp startup/slurm_hosts.cpp startup/sockets.cpp
  watchdog/channel.cpp watchdog/diagnosis.cpp watchdog/health.cpp watchdog/lifeline.cpp watchdog/watchdog.cpp)
target_link_libraries(lockstep_distributed PUBLIC lockstep::core PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> OpenMP::OpenMP_CXX)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(kernels activations.cpp attention.cpp product.cpp windows.cpp winograd.cpp)
  list(TRANSFORM kernels PREPEND operators/avx2/)
  target_sources(lockstep_distributed PRIVATE
    operators/attention.cpp operators/convolution.cpp operators/convolution_ways.cpp operators/cross_entropy.cpp
    operators/embedding.cpp operators/gelu.cpp operators/matmul.cpp operators/max_pool.cpp operators/operators.cpp ${kernels})
  # They stand in for LibTorch's, which a debug build does not slow down either.
  set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -O2)
else()
  target_sources(lockstep_distributed PRIVATE operators/no_replacements.cpp)
endif()

if(LOCKSTEP_WITH_MPI)
  target_sources(lockstep_distributed PRIVATE backends/mpi.cpp)
  target_link_libraries(lockstep_distributed PRIVATE MPI::MPI_CXX)
else()
  target_sources(lockstep_distributed PRIVATE backends/no_mpi.cpp)
endif()

if(TARGET lockstep_cuda)
  target_sources(lockstep_distributed PRIVATE gpu/cuda.cpp)
  target_link_libraries(lockstep_distributed PRIVATE lockstep_cuda)
  set_source_files_properties(gpu/cuda.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_NCCL)
else()
  target_sources(lockstep_distributed PRIVATE gpu/no_cuda.cpp)
endif()

# See backends/gloo_declarations.h.
set(gloo_stand_ins "${CMAKE_CURRENT_BINARY_DIR}/gloo_stand_ins")
foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT "${gloo_stand_ins}/gloo/${header}"
    CONTENT "#include <lockstep/distributed/backends/gloo_declarations.h>\n")
endforeach()
set_source_files_properties(backends/gloo.cpp PROPERTIES
  INCLUDE_DIRECTORIES "${gloo_stand_ins}" COMPILE_DEFINITIONS USE_C10D_GLOO)

# See backends/simd.h.
set_source_files_properties(backends/reduce_kernel.cpp optim/update_kernels.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")
