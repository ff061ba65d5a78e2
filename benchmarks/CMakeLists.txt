# Each NAME.cpp is a program bench_NAME, which a Python benchmark runs.

add_custom_target(benchmarks DEPENDS costep-run)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(bench_${name} "${source}")
  add_dependencies(benchmarks bench_${name})
  target_link_libraries(bench_${name} PRIVATE costep)
endforeach()
