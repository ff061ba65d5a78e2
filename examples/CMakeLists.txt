# Each source file is a program of the same name.

add_custom_target(examples DEPENDS costep-run)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} "${source}")
  add_dependencies(examples ${name})
  target_link_libraries(${name} PRIVATE costep)
endforeach()
