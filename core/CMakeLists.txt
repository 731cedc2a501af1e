# Compiled apart from LibTorch, whose wheel carries fmt headers that clash with a system spdlog.
add_library(lockstep_log OBJECT log.cpp)
lockstep_configure(lockstep_log)
target_link_libraries(lockstep_log PRIVATE spdlog::spdlog)

lockstep_layer(core
  autocast.cpp console.cpp digest.cpp environment.cpp error.cpp exact_sum.cpp file.cpp flags.cpp
  identity.cpp large_tensor.cpp mapping.cpp precision.cpp random.cpp sample_random.cpp sharding.cpp
  table.cpp tensor_text.cpp tensor_tree.cpp text.cpp timer.cpp trace.cpp version.cpp
  $<TARGET_OBJECTS:lockstep_log>)
target_link_libraries(lockstep_core
  PUBLIC torch Threads::Threads
  PRIVATE $<LINK_ONLY:spdlog::spdlog> $<BUILD_INTERFACE:CLI11::CLI11> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> ZLIB::ZLIB)
set_source_files_properties(version.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
