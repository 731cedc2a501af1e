#pragma once

#include <chrono>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/core/error.h>
#include <lockstep/distributed/watchdog/channel.h>
#include <lockstep/launch/options.h>

// How every connection between two launchers begins. Each proves that it has the job's secret, by signing a challenge
// from the other, and node 0 checks that both were started for the same job.

namespace lockstep::launch {

/// Node 0's side. Nothing blocks.
class Doorkeeper {
 public:
  Doorkeeper(const Options& options, detail::Descriptor listener);

  /// The connections that have passed since the last call.
  std::vector<detail::Channel> admit();

  /// Those to wait on.
  [[nodiscard]] std::vector<int> descriptors() const;

 private:
  struct Applicant {
    detail::Channel channel;
    std::string own_challenge = detail::random_token();
    std::optional<std::string> its_challenge;
    std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();
  };

  /// Whether it has passed, or nothing if that is yet to be seen.
  std::optional<bool> examine(Applicant& applicant);

  const Options& options_;
  detail::Descriptor listener_;
  std::list<Applicant> applicants_;
  bool has_told_of_stranger_ = false;
};

/// What is at the endpoint is not this launcher's job.
class Refused : public Error {
 public:
  using Error::Error;
};

/// The other side. Returns a description of the job, or nothing if node 0 does not answer. Throws Refused.
std::optional<std::string> seek_admission(const Options& options, detail::Channel& channel, Seconds patience);

}  // namespace lockstep::launch
