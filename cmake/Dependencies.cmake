find_package(Threads REQUIRED)

include("${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake")
set(oldest_torch 2.10)
if(LOCKSTEP_TORCH_VERSION VERSION_LESS oldest_torch)
  message(FATAL_ERROR "Lockstep needs LibTorch ${oldest_torch} or later, but ${LOCKSTEP_TORCH_FOLDER} is "
    "${LOCKSTEP_TORCH_VERSION}. Put a newer one first in CMAKE_PREFIX_PATH.")
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)  # LibTorch's parallel_for is a template over it.
find_package(spdlog REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
include("${CMAKE_CURRENT_LIST_DIR}/DataLibraries.cmake")

if(LOCKSTEP_WITH_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
  if(NOT MPI_CXX_FOUND)
    message(FATAL_ERROR "MPI was not found. Install Open MPI, or configure with -DLOCKSTEP_WITH_MPI=OFF.")
  endif()
endif()

if(LOCKSTEP_WITH_CURL)
  find_package(CURL 7.68)
  if(NOT CURL_FOUND)
    message(FATAL_ERROR "libcurl was not found. Install it, or configure with -DLOCKSTEP_WITH_CURL=OFF.")
  endif()
endif()
