lockstep_layer(trackers
  forward_statistics.cpp log_handlers.cpp logger.cpp
  backends/built_in.cpp backends/clearml.cpp backends/mlflow.cpp backends/plain_files.cpp backends/polyaxon.cpp
  backends/tensorboard.cpp backends/visdom.cpp backends/wandb.cpp backends/wandb_offline.cpp backends/wandb_online.cpp
  backends/wandb_settings.cpp
  delivery/backlog.cpp delivery/ledger.cpp delivery/run_folder.cpp delivery/sender.cpp delivery/session.cpp
  formats/append_file.cpp formats/names.cpp formats/record.cpp formats/times.cpp formats/wandb_file.cpp
  http/service.cpp)
target_link_libraries(lockstep_trackers
  PUBLIC lockstep::handlers PRIVATE OpenSSL::Crypto ZLIB::ZLIB $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

if(LOCKSTEP_WITH_CURL)
  target_sources(lockstep_trackers PRIVATE http/curl.cpp)
  target_link_libraries(lockstep_trackers PRIVATE CURL::libcurl)
else()
  target_sources(lockstep_trackers PRIVATE http/no_curl.cpp)
endif()
