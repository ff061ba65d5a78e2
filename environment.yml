name: costep
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - cxx-compiler
  - cmake
  - ninja
  - ccache
  - pybind11
  - scikit-build-core
  - zeromq
  - libsodium
  - nlohmann_json
  - xxhash
  - matplotlib-base # the plots in the manual
  - scikit-learn # ships the digits that the demo trains on
  - openmpi # a peer in the benchmarks
  - gtest
  - pytest
  - pytest-timeout
  - hypothesis
  - clang-tools=22
  - clang-22 # the built-in headers that clang-tidy needs
  - ruff
  - mypy
