# Defines the targets `torch` and `c10`, `lockstep_cuda` if LOCKSTEP_WITH_CUDA is on and LibTorch has CUDA, and
# LOCKSTEP_TORCH_VERSION. Both the build and the installed package include it.

if(LOCKSTEP_PYTORCH)
  include("${CMAKE_CURRENT_LIST_DIR}/PyTorchWheel.cmake")
  return()
endif()

find_package(Torch QUIET)
if(NOT Torch_FOUND)
  message(FATAL_ERROR "LibTorch was not found. Add its folder to CMAKE_PREFIX_PATH, or set LOCKSTEP_PYTORCH to a Python "
    "that has PyTorch installed. ${Torch_NOT_FOUND_MESSAGE}")
endif()
set(LOCKSTEP_TORCH_VERSION "${Torch_VERSION}")
set(LOCKSTEP_TORCH_FOLDER "${Torch_DIR}")

if(LOCKSTEP_WITH_CUDA AND TARGET torch_cuda AND NOT TARGET lockstep_cuda)
  # A wheel's own comes before any other on the search path.
  find_path(LOCKSTEP_NCCL_INCLUDE nccl.h PATHS "${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include" NO_DEFAULT_PATH)
  find_path(LOCKSTEP_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  if(NOT LOCKSTEP_NCCL_INCLUDE)
    message(FATAL_ERROR "This LibTorch has CUDA, but nccl.h was not found. Set LOCKSTEP_NCCL_INCLUDE to the folder "
      "that holds it, of the NCCL version that LibTorch was built with.")
  endif()
  add_library(lockstep_cuda INTERFACE IMPORTED GLOBAL)
  target_include_directories(lockstep_cuda INTERFACE "${LOCKSTEP_NCCL_INCLUDE}")
  target_link_libraries(lockstep_cuda INTERFACE torch_cuda)
endif()
