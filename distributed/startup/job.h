#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <c10/core/Device.h>

#include <lockstep/distributed/collectives/executor.h>
#include <lockstep/distributed/collectives/group.h>
#include <lockstep/distributed/options.h>
#include <lockstep/distributed/startup/meeting.h>
#include <lockstep/distributed/watchdog/watchdog.h>

namespace lockstep::detail {

/// This process's part in a job, from meeting the other ranks to parting from them.
class Job {
 public:
  /// A job of this process alone, which ignores the launcher and changes nothing in the process.
  Job();

  /// Meets the other ranks and starts the watchdog, so that whatever fails from here on is told to all of them.
  Job(const LaunchInfo& launch, const WorldOptions& options);

  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  /// Calls `finish`, or fails the job if an exception is unwinding the stack.
  ~Job() { end(); }

  /// Chooses the device, sets up the process, and starts the back end. A collective.
  void connect(const WorldOptions& options);

  /// Waits for all ranks to get here. Throws if any is still calling collectives. In a job of several ranks,
  /// `before_parting` runs while the watchdog still does.
  void finish(const std::function<void()>& before_parting = [] {});

  /// What the destructor does, for when that would be too late.
  void end() noexcept;

  /// Tells all ranks that this one failed with `exception`, and returns the cause that they agree on.
  Failure fail_with(const std::exception_ptr& exception);

  [[nodiscard]] const LaunchInfo& launch() const { return launch_; }
  [[nodiscard]] const WorldOptions& options() const { return options_; }
  [[nodiscard]] c10::Device device() const { return device_; }

  /// Empty outside exact mode. See exact/terms.h.
  [[nodiscard]] const std::string& exact_terms() const { return exact_terms_; }

  [[nodiscard]] Health& health() const { return *fabric_->health; }
  [[nodiscard]] const std::shared_ptr<Group>& everyone() const { return everyone_; }
  Executor& executor() { return executor_; }
  /// Which stream of random numbers that rank's generators follow. In exact mode all follow rank 0's.
  [[nodiscard]] int generator_stream(int rank) const { return options_.exact ? 0 : rank; }

  void set_seed(uint64_t seed);

 private:
  void check_options_agree();
  void try_nccl();

  LaunchInfo launch_;
  WorldOptions options_{.backend = Backend::Gloo};
  c10::Device device_ = c10::kCPU;
  std::string exact_terms_;
  std::shared_ptr<Fabric> fabric_ = std::make_shared<Fabric>();
  std::optional<Meeting> meeting_;
  std::unique_ptr<Watchdog> watchdog_;
  std::shared_ptr<Group> everyone_;
  bool finished_ = false;
  int exceptions_at_start_ = std::uncaught_exceptions();
  Executor executor_;  ///< Last, so that its thread ends while the watchdog can still interrupt it.
};

/// A job that has met and connected. A collective.
std::shared_ptr<Job> start_job(const LaunchInfo& launch, const WorldOptions& options);

void check_timeout(Seconds timeout);

}  // namespace lockstep::detail
