lockstep_layer(kernels
  as_written.cpp batch_norm_passes.cpp convolution_guard.cpp fusions.cpp linear_cross_entropy.cpp narrow_product.cpp
  row_fusion.cpp)
target_link_libraries(lockstep_kernels PUBLIC lockstep::core PRIVATE OpenMP::OpenMP_CXX)

if(NOT LOCKSTEP_WITH_KERNELS)
  target_sources(lockstep_kernels PRIVATE no_kernels.cpp)
  return()
endif()

find_path(LOCKSTEP_HIGHWAY_INCLUDE hwy/highway.h)
if(NOT LOCKSTEP_HIGHWAY_INCLUDE)
  message(FATAL_ERROR "Highway's headers were not found. Install them, or configure with -DLOCKSTEP_WITH_KERNELS=OFF.")
endif()
target_include_directories(lockstep_kernels SYSTEM PRIVATE "${LOCKSTEP_HIGHWAY_INCLUDE}")

set(loops simd/avx2.cpp simd/avx512.cpp)
target_sources(lockstep_kernels PRIVATE
  attention.cpp convolution.cpp convolution_ways.cpp cross_entropy.cpp embedding.cpp gelu.cpp kernels.cpp matmul.cpp
  max_pool.cpp ${loops})
# They stand in for LibTorch's, which a debug build does not slow down either.
set_source_files_properties(${loops} PROPERTIES COMPILE_OPTIONS -O2)
