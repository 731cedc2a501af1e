lockstep_program(differential differential.cpp)
target_link_libraries(differential PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(differential PRIVATE -O0)
