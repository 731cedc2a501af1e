foreach(name engine images loggers nodes recompute training)
  lockstep_program(bench_${name} ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE gpt)
endforeach()
lockstep_program(bench_large_product large_product.cpp)
set_target_properties(bench_nodes PROPERTIES ENABLE_EXPORTS ON)  # It stands in for two calls of the C library.

if(LOCKSTEP_WITH_MPI)
  lockstep_program(bench_all_reduce all_reduce.cpp)
  target_link_libraries(bench_all_reduce PRIVATE MPI::MPI_CXX nlohmann_json::nlohmann_json)
endif()
