target_sources(lockstep_handlers PRIVATE discriminative.cpp plateau.cpp schedule.cpp scheduler.cpp step_event.cpp target.cpp)
