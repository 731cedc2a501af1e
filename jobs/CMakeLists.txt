add_executable(lockstep_job)
set_target_properties(lockstep_job PROPERTIES OUTPUT_NAME lockstep-job)
lockstep_configure(lockstep_job)
target_link_libraries(lockstep_job PRIVATE lockstep::lockstep nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp)
add_dependencies(lockstep_job lockstep_cli)

foreach(folder command report tasks training)
  add_subdirectory(${folder})
endforeach()
