lockstep_layer(distributed
  data_parallel.cpp differentiable.cpp job_identity.cpp options.cpp run.cpp scope.cpp world.cpp world_tensors.cpp
  arithmetic/aten_math.cpp arithmetic/batched_writer.cpp arithmetic/direct_writer.cpp arithmetic/host_loops.cpp
  arithmetic/shard_math.cpp
  backends/butterfly.cpp backends/collectives.cpp backends/gloo.cpp backends/native.cpp backends/network.cpp backends/reduce_kernel.cpp
  backends/shared_memory.cpp backends/shared_regions.cpp backends/through_host.cpp backends/two_level.cpp backends/yield.cpp
  collectives/agreement.cpp collectives/call.cpp collectives/core_sharing.cpp collectives/dispatch.cpp collectives/executor.cpp collectives/gate.cpp collectives/group.cpp
  collectives/messages.cpp collectives/shared_tensor.cpp
  exact/exact_math.cpp exact/ordered_sum.cpp exact/piece.cpp exact/piece_buffers.cpp exact/terms.cpp
  gpu/fault_handler.cpp gpu/nccl_collectives.cpp gpu/nccl_link.cpp gpu/placement.cpp
  optim/adam.cpp optim/muon.cpp optim/optimizer.cpp optim/sgd.cpp optim/shard_plan.cpp optim/sharded_optimizer.cpp
  optim/sharded_state.cpp optim/torch_optimizer.cpp optim/torch_state.cpp optim/update_rule.cpp
  parallel/autograd_collectives.cpp parallel/batch_norm.cpp parallel/buffers.cpp parallel/fingerprint.cpp
  parallel/model_check.cpp parallel/dropout_seeds.cpp parallel/model_identity.cpp parallel/replica_check.cpp
  replicated/flat_memory.cpp replicated/in_place_sum.cpp replicated/overlapped_parameters.cpp
  replicated/replicated_gradients.cpp replicated/replicated_parameters.cpp replicated/single_pass.cpp
  sharding/parameter_shards.cpp sharding/shard_buckets.cpp sharding/shard_owners.cpp sharding/sharded_model.cpp
  sharding/parameter_server.cpp sharding/scattered_sum.cpp sharding/shard_server.cpp sharding/sharded_parameter.cpp
  sharding/sharded_stores.cpp
  startup/allocator.cpp startup/cores.cpp startup/job.cpp startup/launch_info.cpp startup/meeting.cpp startup/process_setup.cpp
  startup/processes.cpp startup/rendezvous.cpp startup/sealed_store.cpp startup/secret.cpp startup/slurm_hosts.cpp
  startup/sockets.cpp startup/threads.cpp startup/torchrun.cpp
  step/buckets.cpp step/device_scalar.cpp step/gradient_collector.cpp step/gradient_store.cpp step/make_step.cpp
  step/parameter_bindings.cpp step/step.cpp step/step_results.cpp step/step_scale.cpp step/step_totals.cpp step/updater.cpp
  watchdog/channel.cpp watchdog/diagnosis.cpp watchdog/health.cpp watchdog/lifeline.cpp watchdog/uninterruptible.cpp
  watchdog/watchdog.cpp)
target_link_libraries(lockstep_distributed
  PUBLIC lockstep::core PRIVATE lockstep::kernels $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> OpenMP::OpenMP_CXX
  OpenSSL::Crypto)

# Compiled apart, so that builds with and without MPI share the rest of this layer in a compiler's cache.
add_library(lockstep_mpi OBJECT)
lockstep_configure(lockstep_mpi)
target_link_libraries(lockstep_mpi PRIVATE lockstep::core)
target_sources(lockstep_distributed PRIVATE $<TARGET_OBJECTS:lockstep_mpi>)
if(LOCKSTEP_WITH_MPI)
  target_sources(lockstep_mpi PRIVATE mpi.cpp backends/mpi.cpp backends/mpi_link.cpp)
  target_link_libraries(lockstep_mpi PRIVATE MPI::MPI_CXX)
  target_link_libraries(lockstep_distributed PRIVATE $<LINK_ONLY:MPI::MPI_CXX>)
else()
  target_sources(lockstep_mpi PRIVATE backends/no_mpi.cpp)
endif()

if(TARGET lockstep_cuda)
  target_sources(lockstep_distributed PRIVATE gpu/cuda.cpp)
  target_link_libraries(lockstep_distributed PRIVATE lockstep_cuda)
  set_source_files_properties(gpu/cuda.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_NCCL)
else()
  target_sources(lockstep_distributed PRIVATE gpu/no_cuda.cpp)
endif()

# See torch_internals/gloo_declarations.h.
set(gloo_stand_ins "${CMAKE_CURRENT_BINARY_DIR}/gloo_stand_ins")
foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT "${gloo_stand_ins}/gloo/${header}"
    CONTENT "#include <lockstep/torch_internals/gloo_declarations.h>\n")
endforeach()
set_source_files_properties(backends/gloo.cpp PROPERTIES
  INCLUDE_DIRECTORIES "${gloo_stand_ins}" COMPILE_DEFINITIONS USE_C10D_GLOO)

# See backends/simd.h.
set_source_files_properties(backends/reduce_kernel.cpp arithmetic/host_loops.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")
