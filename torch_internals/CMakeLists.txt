target_sources(lockstep_core PRIVATE
  deferred_dispatch.cpp deferred_tensor.cpp generators.cpp gradient_hooks.cpp gradient_loan.cpp loss_graph.cpp
  loss_terms.cpp saved_tensor_hooks.cpp stream.cpp surroundings.cpp tensors.cpp thread_state.cpp
  vmap.cpp wait_totals.cpp zip_reader.cpp)

# Its headers clash with those of LibTorch's older vmap, which autograd's include.
set_source_files_properties(vmap.cpp TARGET_DIRECTORY lockstep_core PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
