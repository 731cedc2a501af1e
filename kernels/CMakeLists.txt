lockstep_layer(kernels gradient_loan.cpp)
target_link_libraries(lockstep_kernels PUBLIC lockstep::core PRIVATE OpenMP::OpenMP_CXX)

if(NOT LOCKSTEP_WITH_KERNELS)
  target_sources(lockstep_kernels PRIVATE no_kernels.cpp)
  return()
endif()

set(loops avx2/activations.cpp avx2/attention.cpp avx2/product.cpp avx2/windows.cpp avx2/winograd.cpp)
target_sources(lockstep_kernels PRIVATE
  attention.cpp convolution.cpp convolution_ways.cpp cross_entropy.cpp embedding.cpp gelu.cpp kernels.cpp matmul.cpp
  max_pool.cpp ${loops})
# They stand in for LibTorch's, which a debug build does not slow down either.
set_source_files_properties(${loops} PROPERTIES COMPILE_OPTIONS -O2)
