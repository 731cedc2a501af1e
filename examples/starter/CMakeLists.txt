cmake_minimum_required(VERSION 3.25)
project(Starter LANGUAGES CXX)

set(LOCKSTEP_GIT_URL "" CACHE STRING "Build Lockstep from this repository, in place of an installed one")
if(LOCKSTEP_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(Lockstep GIT_REPOSITORY "${LOCKSTEP_GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(Lockstep)
else()
  find_package(Lockstep 0.1 REQUIRED)
endif()

add_executable(starter main.cpp)
target_link_libraries(starter PRIVATE lockstep::lockstep)
