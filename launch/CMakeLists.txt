add_executable(lockstep_cli
  doctor.cpp inspect.cpp launch.cpp main.cpp node_meeting.cpp options.cpp output.cpp process.cpp supervisor.cpp)
set_target_properties(lockstep_cli PROPERTIES OUTPUT_NAME lockstep)
lockstep_configure(lockstep_cli)
target_link_libraries(lockstep_cli PRIVATE lockstep::distributed CLI11::CLI11)
