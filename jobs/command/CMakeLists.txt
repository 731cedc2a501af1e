target_sources(lockstep_job PRIVATE
  fingerprint.cpp job.cpp job_file.cpp joint_setup.cpp keys.cpp main.cpp preparation.cpp python.cpp ranks.cpp
  result_commands.cpp run_folder.cpp run_lock.cpp run_state.cpp scratch.cpp tasks.cpp train_commands.cpp values.cpp)
