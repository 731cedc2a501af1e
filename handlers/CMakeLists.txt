lockstep_layer(handlers
  best_checkpoint.cpp checkpointer.cpp prebuilt.cpp progress_bar.cpp
  checkpoint/policy.cpp checkpoint/policy/reserve.cpp checkpoint/policy/stop_signals.cpp
  checkpoint/run_state.cpp checkpoint/run_state/frozen_weights.cpp checkpoint/run_state/identity.cpp
  checkpoint/run_state/placement.cpp checkpoint/run_state/tracked_part.cpp
  checkpoint/store.cpp checkpoint/store/draft.cpp checkpoint/store/folder.cpp checkpoint/store/folder_lock.cpp
  checkpoint/store/lineage.cpp checkpoint/store/reader.cpp checkpoint/store/recovery.cpp
  checkpoint/store/second_copy.cpp checkpoint/store/writer.cpp)
target_link_libraries(lockstep_handlers PUBLIC lockstep::engine PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

foreach(folder control metrics monitor profiling schedulers)
  add_subdirectory(${folder})
endforeach()
