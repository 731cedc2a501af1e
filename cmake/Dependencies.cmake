find_package(Threads REQUIRED)

include("${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake")
set(oldest_torch 2.10)
if(LOCKSTEP_TORCH_VERSION VERSION_LESS oldest_torch)
  message(FATAL_ERROR "Lockstep needs LibTorch ${oldest_torch} or later, but ${LOCKSTEP_TORCH_FOLDER} is "
    "${LOCKSTEP_TORCH_VERSION}. Put a newer one first in CMAKE_PREFIX_PATH.")
endif()

# torch_internals/ uses interfaces that any release may change, and not every change stops the compiler.
set(tested_torch 2.11 2.14)
list(JOIN tested_torch " and " tested_text)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" torch_release "${LOCKSTEP_TORCH_VERSION}")
if(torch_release IN_LIST tested_torch)
  message(STATUS "LibTorch ${LOCKSTEP_TORCH_VERSION}: Lockstep is tested with ${tested_text}")
else()
  message(WARNING "Lockstep is tested with LibTorch ${tested_text}, but ${LOCKSTEP_TORCH_FOLDER} is "
    "${LOCKSTEP_TORCH_VERSION}. It uses private interfaces, and a change in one could give wrong results. Before you "
    "train, build the tests and run: lockstep_tests --gtest_filter='TorchInternals*'")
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

if(LOCKSTEP_BUILD_JOBS)
  find_package(yaml-cpp)
  if(NOT yaml-cpp_FOUND)
    message(FATAL_ERROR "yaml-cpp was not found. Install it, or configure with -DLOCKSTEP_BUILD_JOBS=OFF.")
  endif()
  if(NOT TARGET yaml-cpp::yaml-cpp)  # As before release 0.8.
    add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
  endif()
endif()
