target_sources(lockstep_tests PRIVATE delivery_test.cpp log_handlers_test.cpp monitor_test.cpp)

lockstep_program(logged_run logged_run.cpp)
target_compile_options(logged_run PRIVATE -O0)
