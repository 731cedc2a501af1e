lockstep_layer(handlers
  best_checkpoint.cpp checkpointer.cpp progress_bar.cpp
  checkpoint/difference.cpp checkpoint/draft.cpp checkpoint/folder.cpp checkpoint/lineage.cpp checkpoint/rank_zero.cpp
  checkpoint/folder_lock.cpp checkpoint/recovery.cpp checkpoint/reserve.cpp checkpoint/retention.cpp checkpoint/weight_check.cpp
  checkpoint/reader.cpp checkpoint/run_identity.cpp checkpoint/run_state.cpp checkpoint/second_copy.cpp checkpoint/shared_folder.cpp
  checkpoint/snapshot.cpp checkpoint/stop_signals.cpp checkpoint/streaming.cpp checkpoint/writer.cpp)
target_link_libraries(lockstep_handlers PUBLIC lockstep::engine PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

foreach(folder control metrics monitor profiling schedulers)
  add_subdirectory(${folder})
endforeach()
