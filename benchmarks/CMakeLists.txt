foreach(name engine training)
  lockstep_program(bench_${name} ${name}.cpp)
  target_include_directories(bench_${name} PRIVATE ../examples)
endforeach()
target_link_libraries(bench_training PRIVATE nlohmann_json::nlohmann_json)

lockstep_program(bench_loggers loggers.cpp)
target_include_directories(bench_loggers PRIVATE ../examples)
