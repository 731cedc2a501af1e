lockstep_layer(handlers
  checkpointer.cpp progress_bar.cpp
  checkpoint/folder.cpp checkpoint/run_state.cpp checkpoint/stop_signals.cpp checkpoint/writer.cpp)
target_link_libraries(lockstep_handlers PUBLIC lockstep::engine)

add_subdirectory(loggers)
add_subdirectory(metrics)
add_subdirectory(monitor)
add_subdirectory(profiling)
