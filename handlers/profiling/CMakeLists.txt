target_sources(lockstep_handlers PRIVATE
  iteration_csv.cpp throughput.cpp time_profiler.cpp timeline.cpp timer.cpp trace_file.cpp verdict.cpp)
