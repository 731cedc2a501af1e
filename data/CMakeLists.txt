lockstep_layer(data
  arrays.cpp file_names.cpp image.cpp image_folder.cpp image_listing.cpp normalize.cpp picture_folder.cpp splits.cpp
  tar_images.cpp tar_shards.cpp transforms.cpp images/encoded_image.cpp shards/lane.cpp)
target_link_libraries(lockstep_data PUBLIC lockstep::core PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

if(LOCKSTEP_WITH_KERNELS)
  target_sources(lockstep_data PRIVATE images/rgb_kernels.cpp)
  target_include_directories(lockstep_data SYSTEM PRIVATE "${LOCKSTEP_HIGHWAY_INCLUDE}")
else()
  target_sources(lockstep_data PRIVATE images/no_rgb_kernels.cpp)
endif()

if(LOCKSTEP_WITH_IMAGES)
  target_sources(lockstep_data PRIVATE images/jpeg.cpp images/png.cpp images/webp.cpp)
  target_link_libraries(lockstep_data PRIVATE JPEG::JPEG PNG::PNG lockstep_webp)
else()
  target_sources(lockstep_data PRIVATE images/no_codecs.cpp)
endif()

if(LOCKSTEP_WITH_ARCHIVES)
  target_sources(lockstep_data PRIVATE shards/tar_entries.cpp shards/tar_reader.cpp shards/unpacking.cpp)
  target_link_libraries(lockstep_data PRIVATE LibArchive::LibArchive ZLIB::ZLIB)
else()
  target_sources(lockstep_data PRIVATE shards/no_tar_reader.cpp)
endif()
