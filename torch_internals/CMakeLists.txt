target_sources(lockstep_core PRIVATE
  arrivals.cpp deferred_dispatch.cpp deferred_tensor.cpp saved_tensor_hooks.cpp surroundings.cpp)
