target_sources(lockstep_job PRIVATE defaults.cpp examination.cpp recipe.cpp record.cpp results.cpp scoring.cpp train.cpp)
