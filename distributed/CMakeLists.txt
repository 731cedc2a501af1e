lockstep_layer(distributed
  call.cpp data_parallel.cpp executor.cpp group.cpp job.cpp options.cpp run.cpp scope.cpp
  world.cpp world_tensors.cpp
  backends/collectives.cpp backends/gloo.cpp backends/network.cpp backends/reduce_kernel.cpp
  backends/shared_memory.cpp backends/shared_regions.cpp backends/two_level.cpp
  operators/matmul.cpp
  optim/adamw.cpp optim/optimizer.cpp optim/sgd.cpp optim/sharded_optimizer.cpp optim/torch_optimizer.cpp
  optim/update_kernels.cpp
  parallel/buckets.cpp parallel/model_check.cpp parallel/reducer.cpp
  startup/cores.cpp startup/launch_info.cpp startup/meeting.cpp startup/process_setup.cpp startup/rendezvous.cpp
  startup/sockets.cpp
  watchdog/channel.cpp watchdog/diagnosis.cpp watchdog/health.cpp watchdog/watchdog.cpp)
target_link_libraries(lockstep_distributed PUBLIC lockstep::core PRIVATE nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)

if(LOCKSTEP_WITH_MPI)
  target_sources(lockstep_distributed PRIVATE backends/mpi.cpp)
  target_link_libraries(lockstep_distributed PRIVATE MPI::MPI_CXX)
else()
  target_sources(lockstep_distributed PRIVATE backends/no_mpi.cpp)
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
