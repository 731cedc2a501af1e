target_sources(lockstep_handlers PRIVATE events.cpp wait_counter.cpp)
