target_sources(lockstep_core PRIVATE
  checkpoint_format.cpp checkpoint_parts.cpp csv.cpp json.cpp mapped_weights.cpp omitted_weights.cpp safetensors.cpp
  state_dict.cpp weight_files.cpp weight_origin.cpp weights.cpp)
