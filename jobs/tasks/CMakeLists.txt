foreach(folder arrays images texts)
  add_subdirectory(${folder})
endforeach()
