target_sources(lockstep_handlers PRIVATE
  early_stopping.cpp history.cpp objective.cpp output_store.cpp rate_finder.cpp stop_on_nan.cpp time_limit.cpp weight_average.cpp)
