target_sources(lockstep_tests PRIVATE control_test.cpp schedulers_test.cpp second_copy_test.cpp)
