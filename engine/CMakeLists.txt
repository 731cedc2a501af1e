lockstep_layer(engine
  engine_base.cpp engine_loop.cpp event.cpp grad_scaler.cpp handler_table.cpp loss.cpp model_call.cpp
  division.cpp dealt_division.cpp exact_division.cpp packed_division.cpp row_division.cpp token_division.cpp
  forward_pass.cpp packing_trial.cpp predict.cpp state.cpp supervised.cpp
  data/data_identity.cpp
  data/batch.cpp data/data_loader.cpp data/dataset.cpp data/delivery.cpp data/feed.cpp data/idx.cpp data/prefetcher.cpp
  data/loader_options.cpp data/mixing.cpp data/packing.cpp data/padding.cpp data/sampler.cpp
  data/shard_loader.cpp data/upload.cpp
  dataflow/meter.cpp dataflow/report.cpp)
target_link_libraries(lockstep_engine
  PUBLIC lockstep::distributed lockstep::models lockstep::data
  PRIVATE lockstep::kernels $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> OpenMP::OpenMP_CXX ZLIB::ZLIB)
