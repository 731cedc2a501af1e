target_sources(lockstep_handlers PRIVATE events.cpp forward_statistics.cpp wait_counter.cpp)
