# Most of a source's compile time goes on LibTorch's headers, so the sources of one target are compiled as one. Their
# private names must therefore differ. CMake leaves out a source that has flags of its own.

# The largest targets are halved, for two cores and less memory. These folders are their second halves.
set(lockstep_second_halves
  "^(distributed/(arithmetic|exact|optim|parallel|replicated|sharding|step)|jobs/(command|report)|tests/(handlers|loggers))/")

function(lockstep_unite_sources target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(home ${target} SOURCE_DIR)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  list(LENGTH sources count)
  if(count LESS 2)
    return()
  endif()
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${home}" NORMALIZE)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE path)
    set(group first)
    if(path MATCHES "${lockstep_second_halves}")
      set(group second)
    endif()
    set_source_files_properties("${source}" TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP "${group}")
  endforeach()
  # Relative paths in the generated files let every clone share a compiler cache.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  # GCC takes an included source for a header, where a member of a private type would be a mistake.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()

get_property(targets GLOBAL PROPERTY LOCKSTEP_TARGETS)
foreach(target IN LISTS targets)
  lockstep_unite_sources(${target})
endforeach()
