target_sources(lockstep_handlers PRIVATE accuracy.cpp loss.cpp metric.cpp)
