#pragma once

// Suites whose names start with "Ranks" run as real processes, in each configuration that tests/CMakeLists.txt lists.
// The others run in one process.

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include <lockstep/distributed/world.h>

namespace lockstep::testing {

/// Set by a program that is to be skipped on the CPU.
inline bool needs_gpu = false;

/// Set by --expect-aten: the update must go through ATen's operators although the rank computes on the CPU.
inline bool expects_aten = false;

/// The job that this test program is a rank of.
const World& world();

inline int last_rank() {
  return world().size() - 1;
}

/// Whether `action` throws an exception whose message holds all of `fragments`.
::testing::AssertionResult throws(const std::function<void()>& action, const std::vector<std::string>& fragments);

/// The warnings that `action` makes this rank print.
std::string warnings_of(const std::function<void()>& action);

/// On rank 0, whether `action` prints one warning, which holds all of `fragments`. Elsewhere, whether it prints none.
::testing::AssertionResult warns_once(const std::function<void()>& action, const std::vector<std::string>& fragments);

::testing::AssertionResult holds(const std::string& text, const std::vector<std::string>& fragments);

/// Whether the tensors have one shape and type, and no two elements differ by more than `tolerance`. NaN equals NaN.
::testing::AssertionResult close(const at::Tensor& actual, const at::Tensor& expected, double tolerance = 0);

/// Uniform values in [-1, 1) that depend on `seed` alone, so that every rank can compute every other's data.
at::Tensor seeded(at::IntArrayRef shape, uint64_t seed, at::ScalarType type = at::kFloat);

/// `tensor` where this rank computes.
at::Tensor on_device(const at::Tensor& tensor);

/// This rank's rows of `whole`.
at::Tensor own_rows(const at::Tensor& whole);

std::string read_text(const std::filesystem::path& path);

/// A new folder of this rank's own, which is removed afterwards.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace lockstep::testing
