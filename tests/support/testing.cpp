#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/rand.h>

#include <lockstep/core/log.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/run.h>

#include "support/testing.h"

namespace lockstep::testing {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

namespace {

const World* the_world = nullptr;

}  // namespace

const World& world() {
  return *the_world;
}

AssertionResult holds(const std::string& text, const std::vector<std::string>& fragments) {
  for (const std::string& fragment : fragments) {
    if (text.find(fragment) == std::string::npos)
      return AssertionFailure() << '"' << fragment << "\" is not in: " << text;
  }
  return AssertionSuccess();
}

AssertionResult throws(const std::function<void()>& action, const std::vector<std::string>& fragments) {
  try {
    action();
  } catch (...) {
    return holds(detail::message_of(), fragments);
  }
  return AssertionFailure() << "nothing was thrown";
}

std::string warnings_of(const std::function<void()>& action) {
  std::exception_ptr error;
  ::testing::internal::CaptureStderr();
  log::set_level(log::Level::Warning);
  try {
    action();
  } catch (...) {
    error = std::current_exception();
  }
  log::set_level(log::Level::Error);  // As for all other tests.
  std::string printed = ::testing::internal::GetCapturedStderr();
  if (error) std::rethrow_exception(error);
  return printed;
}

AssertionResult warns_once(const std::function<void()>& action, const std::vector<std::string>& fragments) {
  const std::string printed = warnings_of(action);
  if (std::ranges::count(printed, '\n') != (world().rank() == 0 ? 1 : 0))
    return AssertionFailure() << "got: " << printed;
  return world().rank() == 0 ? holds(printed, fragments) : AssertionSuccess();
}

AssertionResult close(const at::Tensor& actual, const at::Tensor& expected, double tolerance) {
  if (detail::describe(actual) != detail::describe(expected)) {
    return AssertionFailure() << "got " << detail::describe(actual) << " instead of " << detail::describe(expected);
  }
  if (actual.defined() && !(actual.is_cpu() && expected.is_cpu()))
    return close(actual.cpu(), expected.cpu(), tolerance);
  if (!actual.defined() || actual.equal(expected)) return AssertionSuccess();
  if (actual.is_complex() && actual.allclose(expected, 0, tolerance)) return AssertionSuccess();
  if (actual.is_floating_point() && actual.to(at::kDouble).allclose(expected.to(at::kDouble), 0, tolerance, true)) {
    return AssertionSuccess();
  }
  return AssertionFailure() << "on rank " << world().rank() << ", the elements of " << detail::describe(actual)
                            << " differ by up to "
                            << actual.to(at::kDouble).sub(expected.to(at::kDouble)).abs().max().item<double>();
}

at::Tensor seeded(at::IntArrayRef shape, uint64_t seed, at::ScalarType type) {
  return at::rand(shape, at::detail::createCPUGenerator(seed), at::kDouble).mul(2).sub(1).to(type);
}

at::Tensor on_device(const at::Tensor& tensor) {
  return tensor.to(world().device());
}

at::Tensor own_rows(const at::Tensor& whole) {
  return whole.tensor_split(world().size())[world().rank()];
}

std::string read_text(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "lockstep test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) detail::fail_with_errno("cannot create ", pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace lockstep::testing

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  std::string expected_world;
  lockstep::Flags flags;
  flags.add("--expect", expected_world, "The world that must start, so that no fallback to another can pass");
  flags.add("--expect-aten", lockstep::testing::expects_aten, "The update must take the route of GPUs");
  bool is_skipped = false;
  const int status = lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    is_skipped = lockstep::testing::needs_gpu && world.device().is_cpu() && expected_world.empty();
    if (is_skipped) return lockstep::log::info("skipped: there is no GPU");
    if (!expected_world.empty() && lockstep::detail::concat(world) != expected_world) {
      lockstep::detail::fail("expected ", expected_world, ", but got ", world);
    }
    lockstep::log::set_level(lockstep::log::Level::Error);
    lockstep::testing::the_world = &world;
    if (RUN_ALL_TESTS() != 0) lockstep::detail::fail("tests failed");
    if (testing::UnitTest::GetInstance()->test_to_run_count() == 0)
      lockstep::detail::fail("no test matches the filter");
  });
  constexpr int kSkipped = 77;  // As ctest and Automake know it.
  return status == 0 && is_skipped ? kSkipped : status;
}
