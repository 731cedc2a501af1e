target_sources(lockstep_job PRIVATE ../language_model.cpp ../text_classification.cpp text_file.cpp token_files.cpp)
