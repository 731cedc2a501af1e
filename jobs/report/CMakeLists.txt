target_sources(lockstep_job PRIVATE chart.cpp html.cpp numbers.cpp report.cpp)
