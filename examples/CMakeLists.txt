# starter/ is a project of its own, which tests/packaging builds.
lockstep_program(train_images train_images.cpp)
target_link_libraries(train_images PRIVATE nlohmann_json::nlohmann_json)

add_library(gpt STATIC gpt/corpus.cpp gpt/hugging_face.cpp gpt/model.cpp)
lockstep_configure(gpt)
target_include_directories(gpt PUBLIC .)
target_link_libraries(gpt PUBLIC lockstep::lockstep nlohmann_json::nlohmann_json)
lockstep_program(train_gpt train_gpt.cpp)
target_link_libraries(train_gpt PRIVATE gpt)

if(LOCKSTEP_WITH_MPI)
  lockstep_program(surrogate surrogate.cpp)
  target_link_libraries(surrogate PRIVATE MPI::MPI_CXX)
endif()
