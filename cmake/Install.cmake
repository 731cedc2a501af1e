# The installed package names nothing by its absolute path, so its prefix can be moved.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep")

foreach(layer core kernels models data distributed engine handlers trackers)
  set_target_properties(lockstep_${layer} PROPERTIES EXPORT_NAME ${layer})
  install(TARGETS lockstep_${layer} EXPORT LockstepTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
endforeach()

include("${CMAKE_CURRENT_LIST_DIR}/PublicHeaders.cmake")
lockstep_public_headers(headers)
if(LOCKSTEP_WITH_MPI)
  list(APPEND headers distributed/mpi.h)
endif()
foreach(header IN LISTS headers)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/lockstep/${folder}")
endforeach()

# The programs look for LibTorch where the build found it, after LD_LIBRARY_PATH.
set_target_properties(lockstep_cli lockstep_tools PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
set_target_properties(lockstep_cli PROPERTIES EXPORT_NAME cli)
install(TARGETS lockstep lockstep_cli EXPORT LockstepTargets)
install(TARGETS lockstep_tools)
install(EXPORT LockstepTargets NAMESPACE lockstep:: DESTINATION "${package_folder}")

string(REGEX MATCH "^[0-9]+\\.[0-9]+" torch_release "${LOCKSTEP_TORCH_VERSION}")
set(has_cuda FALSE)
set(with_cuda "")
if(TARGET lockstep_cuda)
  set(has_cuda TRUE)
  set(with_cuda " with CUDA")
endif()
configure_file(cmake/LockstepConfig.cmake.in package/LockstepConfig.cmake @ONLY)
write_basic_package_version_file(package/LockstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES
  "${PROJECT_BINARY_DIR}/package/LockstepConfig.cmake" "${PROJECT_BINARY_DIR}/package/LockstepConfigVersion.cmake"
  cmake/DataLibraries.cmake cmake/LibTorch.cmake cmake/PyTorchWheel.cmake DESTINATION "${package_folder}")
install(DIRECTORY python DESTINATION "${CMAKE_INSTALL_DATADIR}/lockstep" PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/lockstep")

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "lockstep-${PROJECT_VERSION}-libtorch-${torch_release}-${CMAKE_SYSTEM_PROCESSOR}")
  include(CPack)
endif()
