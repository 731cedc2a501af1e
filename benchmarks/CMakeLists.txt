lockstep_program(bench_training training.cpp)
target_include_directories(bench_training PRIVATE ../examples)
target_link_libraries(bench_training PRIVATE nlohmann_json::nlohmann_json)

lockstep_program(bench_loggers loggers.cpp)
target_include_directories(bench_loggers PRIVATE ../examples)
