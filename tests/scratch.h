#pragma once

#include <gtest/gtest.h>

#include <filesystem>

namespace costep::testing {

/// A directory that lasts as long as a test.
struct Scratch {
  Scratch() {
    std::string pattern = ::testing::TempDir() + "costep-XXXXXX";
    path = mkdtemp(pattern.data());
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(path); }

  std::filesystem::path path;
};

}  // namespace costep::testing
