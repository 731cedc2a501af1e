# The examples of the manual are only compiled.
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
set(generator "${PROJECT_SOURCE_DIR}/scripts/doc_examples.py")
add_custom_command(OUTPUT examples.cpp
  COMMAND Python3::Interpreter "${generator}" examples.cpp ${pages}
  DEPENDS "${generator}" ${pages} VERBATIM)
add_library(doc_examples OBJECT examples.cpp)
lockstep_configure(doc_examples)
target_include_directories(doc_examples PRIVATE .)
target_link_libraries(doc_examples PRIVATE lockstep::lockstep)
target_compile_options(doc_examples PRIVATE -O0 -Wno-shadow -Wno-unused -Wno-unused-parameter)
