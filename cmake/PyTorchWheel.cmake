# Defines the targets of LibTorch.cmake from the PyTorch that the Python LOCKSTEP_PYTORCH has installed.
# PyTorch's own CMake files need a whole CUDA toolkit with nvcc. Lockstep has no kernels, so headers are enough.

execute_process(COMMAND "${LOCKSTEP_PYTORCH}" -c "
import importlib.metadata, importlib.util
print(importlib.util.find_spec('torch').submodule_search_locations[0], importlib.metadata.version('torch'), sep=';')"
  OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
if(failed)
  message(FATAL_ERROR "LOCKSTEP_PYTORCH is '${LOCKSTEP_PYTORCH}', which is not a Python that has PyTorch installed.")
endif()
list(GET wheel 0 torch_folder)
list(GET wheel 1 LOCKSTEP_TORCH_VERSION)
set(LOCKSTEP_TORCH_FOLDER "${torch_folder}")
if(TARGET torch)  # An earlier find_package(Lockstep) has defined them.
  return()
endif()
message(STATUS "Found PyTorch ${LOCKSTEP_TORCH_VERSION}: ${torch_folder}")

add_library(c10 INTERFACE IMPORTED GLOBAL)
target_include_directories(c10 INTERFACE "${torch_folder}/include")
target_link_libraries(c10 INTERFACE "${torch_folder}/lib/libc10.so")

add_library(torch INTERFACE IMPORTED GLOBAL)
target_include_directories(torch INTERFACE "${torch_folder}/include/torch/csrc/api/include")
target_compile_definitions(torch INTERFACE USE_DISTRIBUTED)
target_link_libraries(torch INTERFACE "${torch_folder}/lib/libtorch_cpu.so" c10)

# A process must have one OpenMP runtime, and the wheel brings its own.
if(EXISTS "${torch_folder}/lib/libgomp.so.1")
  set(OpenMP_gomp_LIBRARY "${torch_folder}/lib/libgomp.so.1" CACHE FILEPATH "The OpenMP runtime")
endif()

if(LOCKSTEP_WITH_CUDA AND EXISTS "${torch_folder}/lib/libtorch_cuda.so")
  cmake_path(GET torch_folder PARENT_PATH packages)
  file(GLOB cuda_includes "${packages}/nvidia/*/include")
  find_path(LOCKSTEP_CUDA_CRT_INCLUDE crt/host_defines.h
    HINTS ${cuda_includes} PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include NO_CMAKE_FIND_ROOT_PATH)
  file(GLOB cuda_runtime "${packages}/nvidia/*/lib/libcudart.so.*")
  if(NOT LOCKSTEP_CUDA_CRT_INCLUDE OR NOT cuda_runtime)
    message(FATAL_ERROR "This PyTorch has CUDA, but some of CUDA's headers or its runtime are missing. "
      "Install the packages nvidia-cuda-crt and nvidia-cuda-cccl of its CUDA version, set CUDA_HOME, or configure with "
      "-DLOCKSTEP_WITH_CUDA=OFF.")
  endif()
  add_library(lockstep_cuda INTERFACE IMPORTED GLOBAL)
  target_include_directories(lockstep_cuda INTERFACE ${cuda_includes} "${LOCKSTEP_CUDA_CRT_INCLUDE}")
  target_link_libraries(lockstep_cuda INTERFACE
    "${torch_folder}/lib/libtorch_cuda.so" "${torch_folder}/lib/libc10_cuda.so" ${cuda_runtime})

  # cuDNN opens NVRTC by name, and NVRTC its builtins, and neither knows the wheel's folders. Python loads them first.
  file(GLOB opened_by_name "${packages}/nvidia/*/lib/libnvrtc.so.*" "${packages}/nvidia/*/lib/libnvrtc-builtins.so.*")
  target_link_libraries(lockstep_cuda INTERFACE -Wl,--push-state,--no-as-needed ${opened_by_name} -Wl,--pop-state)
endif()
