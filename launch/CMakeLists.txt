add_executable(lockstep_tools doctor.cpp export.cpp inspect.cpp output.cpp tools_main.cpp)
set_target_properties(lockstep_tools PROPERTIES OUTPUT_NAME lockstep-tools)
lockstep_configure(lockstep_tools)
target_link_libraries(lockstep_tools PRIVATE lockstep::distributed lockstep::models CLI11::CLI11)

# Loading LibTorch would take the launcher as long as it takes a rank, so it has its own copy of the little that it uses.
add_executable(lockstep_cli
  launch.cpp local_ranks.cpp main.cpp options.cpp output.cpp process.cpp rank_count.cpp relay.cpp secret_file.cpp
  signal_queue.cpp supervisor.cpp
  nodes/admission.cpp nodes/coordinator.cpp nodes/endpoint.cpp nodes/member.cpp nodes/node_link.cpp nodes/probation.cpp
  nodes/roster.cpp
  ../core/environment.cpp ../core/error.cpp ../core/file.cpp ../core/text.cpp ../core/version.cpp
  ../distributed/startup/cores.cpp ../distributed/startup/processes.cpp ../distributed/startup/secret.cpp
  ../distributed/startup/sockets.cpp ../distributed/watchdog/channel.cpp)
add_executable(lockstep::cli ALIAS lockstep_cli)
set_target_properties(lockstep_cli PROPERTIES OUTPUT_NAME lockstep)
lockstep_configure(lockstep_cli)
target_compile_definitions(lockstep_cli PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(lockstep_cli PRIVATE c10 CLI11::CLI11 OpenSSL::Crypto Threads::Threads)
add_dependencies(lockstep_cli lockstep_tools)
