# Each source file is a program of the same name.

add_custom_target(examples DEPENDS costep-run)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} "${source}")
  add_dependencies(examples ${name})
  target_link_libraries(${name} PRIVATE costep)
endforeach()

# Those in mpi/ need its header and its C library, and are left out without them.
find_path(MPI_INCLUDE_DIR mpi.h PATH_SUFFIXES openmpi mpich)
find_library(MPI_LIBRARY mpi)
if(MPI_INCLUDE_DIR AND MPI_LIBRARY)
  add_executable(from_mpi mpi/from_mpi.cpp)
  add_dependencies(examples from_mpi)
  target_include_directories(from_mpi SYSTEM PRIVATE "${MPI_INCLUDE_DIR}")
  target_compile_definitions(from_mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_link_libraries(from_mpi PRIVATE costep "${MPI_LIBRARY}")
endif()
