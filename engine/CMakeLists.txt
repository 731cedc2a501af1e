lockstep_layer(engine
  engine_base.cpp engine_loop.cpp event.cpp handler_table.cpp loss.cpp state.cpp supervised.cpp
  data/data_loader.cpp data/dataset.cpp data/feed.cpp data/idx.cpp data/prefetcher.cpp data/sample_random.cpp
  data/sampler.cpp)
target_link_libraries(lockstep_engine PUBLIC lockstep::distributed PRIVATE OpenMP::OpenMP_CXX ZLIB::ZLIB)
