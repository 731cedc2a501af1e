target_sources(lockstep_handlers PRIVATE
  log_handlers.cpp logger.cpp
  delivery/backlog.cpp delivery/ledger.cpp delivery/run_folder.cpp delivery/sender.cpp delivery/session.cpp
  formats/append_file.cpp formats/escape.cpp formats/histogram.cpp formats/names.cpp formats/record.cpp
  formats/times.cpp formats/wandb_file.cpp
  http/address.cpp http/service.cpp
  trackers/built_in.cpp trackers/clearml.cpp trackers/mlflow.cpp trackers/plain_files.cpp
  trackers/polyaxon.cpp trackers/tensorboard.cpp trackers/visdom.cpp trackers/wandb.cpp trackers/wandb_offline.cpp
  trackers/wandb_online.cpp trackers/wandb_settings.cpp)
target_link_libraries(lockstep_handlers PRIVATE ZLIB::ZLIB)

if(LOCKSTEP_WITH_CURL)
  target_sources(lockstep_handlers PRIVATE http/curl.cpp)
  target_link_libraries(lockstep_handlers PRIVATE CURL::libcurl OpenSSL::Crypto)
else()
  target_sources(lockstep_handlers PRIVATE http/no_curl.cpp)
endif()
