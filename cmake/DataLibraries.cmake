# Finds the libraries of data/ that LOCKSTEP_WITH_IMAGES and LOCKSTEP_WITH_ARCHIVES ask for. Both the build and the
# installed package include it.

if(LOCKSTEP_WITH_IMAGES)
  find_package(JPEG QUIET)
  find_package(PNG QUIET)
  # Only some builds of libwebp have a CMake package.
  find_path(LOCKSTEP_WEBP_INCLUDE webp/demux.h)
  find_library(LOCKSTEP_WEBP_LIBRARY webp)
  find_library(LOCKSTEP_WEBP_DEMUX_LIBRARY webpdemux)
  if(NOT JPEG_FOUND OR NOT PNG_FOUND OR NOT LOCKSTEP_WEBP_INCLUDE OR NOT LOCKSTEP_WEBP_LIBRARY OR NOT LOCKSTEP_WEBP_DEMUX_LIBRARY)
    message(FATAL_ERROR "libjpeg-turbo, libpng or libwebp was not found. Install them, or build Lockstep with "
      "-DLOCKSTEP_WITH_IMAGES=OFF.")
  endif()
  if(NOT TARGET lockstep_webp)
    add_library(lockstep_webp INTERFACE IMPORTED GLOBAL)
    target_include_directories(lockstep_webp INTERFACE "${LOCKSTEP_WEBP_INCLUDE}")
    target_link_libraries(lockstep_webp INTERFACE "${LOCKSTEP_WEBP_DEMUX_LIBRARY}" "${LOCKSTEP_WEBP_LIBRARY}")
  endif()
endif()

if(LOCKSTEP_WITH_ARCHIVES)
  find_package(LibArchive QUIET)
  if(NOT LibArchive_FOUND)
    message(FATAL_ERROR "libarchive was not found. Install it, or build Lockstep with -DLOCKSTEP_WITH_ARCHIVES=OFF.")
  endif()
endif()
