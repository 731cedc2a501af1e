target_sources(lockstep_job PRIVATE
  ../supervised.cpp array_files.cpp columns.cpp loss_file.cpp matching.cpp objective.cpp trial.cpp)
