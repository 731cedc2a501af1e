target_sources(lockstep_core PRIVATE
  checkpoint_format.cpp checkpoint_parts.cpp csv.cpp json.cpp safetensors.cpp state_dict.cpp weight_files.cpp weights.cpp)
