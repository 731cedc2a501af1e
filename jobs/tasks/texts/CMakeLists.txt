target_sources(lockstep_job PRIVATE ../text_classification.cpp text_file.cpp)
