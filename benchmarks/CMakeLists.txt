foreach(name engine loggers training)
  lockstep_program(bench_${name} ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE gpt)
endforeach()
