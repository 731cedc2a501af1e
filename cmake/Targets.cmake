# Headers sit beside their sources. Links under this folder let them be included as <lockstep/LAYER/...>.
set(LOCKSTEP_INCLUDE_DIR "${PROJECT_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${LOCKSTEP_INCLUDE_DIR}/lockstep")
foreach(folder core torch_internals formats kernels models data distributed engine handlers trackers launch jobs)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}" "${LOCKSTEP_INCLUDE_DIR}/lockstep/${folder}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/lockstep.h" "${LOCKSTEP_INCLUDE_DIR}/lockstep/lockstep.h" SYMBOLIC)

# The settings of every target that this project compiles.
function(lockstep_configure target)
  set_property(GLOBAL APPEND PROPERTY LOCKSTEP_TARGETS ${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${LOCKSTEP_INCLUDE_DIR}>")
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion -Wno-missing-field-initializers
    $<$<BOOL:${LOCKSTEP_WARNINGS_AS_ERRORS}>:-Werror>)
  # GCC 12 raises these wrongly in its own vectors and strings.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    target_compile_options(${target} PRIVATE
      -Wno-array-bounds -Wno-maybe-uninitialized -Wno-restrict -Wno-stringop-overflow -Wno-stringop-overread)
  endif()
endfunction()

# lockstep_layer(NAME SOURCES...) defines the library lockstep::NAME.
function(lockstep_layer name)
  add_library(lockstep_${name} STATIC ${ARGN})
  add_library(lockstep::${name} ALIAS lockstep_${name})
  lockstep_configure(lockstep_${name})
endfunction()

# lockstep_program(NAME SOURCES...) defines a program that uses the whole library.
function(lockstep_program name)
  add_executable(${name} ${ARGN})
  lockstep_configure(${name})
  target_link_libraries(${name} PRIVATE lockstep::lockstep)
endfunction()
