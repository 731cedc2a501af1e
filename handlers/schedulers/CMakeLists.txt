target_sources(lockstep_handlers PRIVATE discriminative.cpp plateau.cpp schedule.cpp scheduler.cpp target.cpp)
