target_sources(lockstep_handlers PRIVATE throughput.cpp timer.cpp)
