# The wheel's form of the library: one shared library that hides its dependencies, so that C++ users need no other
# package. Only linking changes here, so the compiler's cache serves the objects of the preset `cuda`.

# CUDA's part is a module, which open_cuda.cpp opens if PyTorch has CUDA.
set(module lockstep_cuda_module)
set(cuda_object "/gpu/cuda[.]cpp")

add_library(lockstep_shared SHARED)
foreach(layer IN LISTS lockstep_layers)
  target_sources(lockstep_shared PRIVATE "$<FILTER:$<TARGET_OBJECTS:lockstep_${layer}>,EXCLUDE,${cuda_object}>")
endforeach()
set_target_properties(lockstep_shared PROPERTIES OUTPUT_NAME lockstep EXPORT_NAME lockstep LINKER_LANGUAGE CXX)
target_link_libraries(lockstep_shared PRIVATE $<BUILD_INTERFACE:lockstep::lockstep> INTERFACE $<INSTALL_INTERFACE:torch>)
target_link_options(lockstep_shared PRIVATE LINKER:-Bsymbolic-functions,--no-undefined)
target_compile_features(lockstep_shared INTERFACE cxx_std_20)
install(TARGETS lockstep_shared EXPORT LockstepTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")

# The whole of conda-forge's libarchive would bring libraries that reading a tar file does not need, one under the GPL.
if(LibArchive_LIBRARY MATCHES "\\.a$")
  set_property(TARGET LibArchive::LibArchive APPEND PROPERTY INTERFACE_LINK_LIBRARIES zstd -l:liblzma.so.5 bz2 iconv)
endif()

set(cuda_release "")
set(beside_pytorch lockstep_shared ${programs})
if(TARGET lockstep_cuda)
  get_target_property(cuda_libraries lockstep_cuda INTERFACE_LINK_LIBRARIES)
  set_property(TARGET lockstep_cuda PROPERTY INTERFACE_LINK_LIBRARIES "")
  string(REGEX REPLACE ".*libcudart\\.so\\.([0-9]+).*" "\\1" cuda_release "${cuda_libraries}")

  target_sources(lockstep_shared PRIVATE "${CMAKE_CURRENT_LIST_DIR}/open_cuda.cpp")
  add_library(${module} MODULE "$<FILTER:$<TARGET_OBJECTS:lockstep_distributed>,INCLUDE,${cuda_object}>")
  set_target_properties(${module} PROPERTIES OUTPUT_NAME lockstep_cuda LINKER_LANGUAGE CXX)
  target_link_libraries(${module} PRIVATE lockstep_shared torch ${cuda_libraries})
  target_link_options(${module} PRIVATE LINKER:--no-undefined)
  install(TARGETS ${module} DESTINATION "${CMAKE_INSTALL_LIBDIR}")
  list(APPEND beside_pytorch ${module})
endif()

# It comes first, so GNU ld takes nothing from the static libraries. mold would.
foreach(program lockstep_tools lockstep_job)
  get_target_property(libraries ${program} LINK_LIBRARIES)
  set_property(TARGET ${program} PROPERTY LINK_LIBRARIES lockstep_shared ${libraries})
endforeach()
set_target_properties(${beside_pytorch} PROPERTIES
  INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../../torch/lib;$ORIGIN/../../nvidia/cu${cuda_release}/lib")

file(CONFIGURE OUTPUT package/built-for.txt CONTENT "${LOCKSTEP_TORCH_VERSION}\n${cuda_release}\n")
install(FILES "${PROJECT_BINARY_DIR}/package/built-for.txt" DESTINATION .)
