lockstep_layer(handlers
  checkpointer.cpp progress_bar.cpp
  checkpoint/folder.cpp checkpoint/run_state.cpp checkpoint/stop_signals.cpp checkpoint/writer.cpp
  metrics/accuracy.cpp metrics/loss.cpp metrics/metric.cpp
  profiling/throughput.cpp)
target_link_libraries(lockstep_handlers PUBLIC lockstep::engine)
