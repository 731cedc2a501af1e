#pragma once

#include <lockstep/core/error.h>

namespace lockstep {

/// The job as a whole has failed: a rank threw, died or froze, or ranks called different collectives. The message
/// names the rank at fault. Every later collective throws it too.
class JobError : public Error {
 public:
  using Error::Error;
};

/// A signal has stopped the run, and it is saved. It is thrown on all ranks together, and is no failure:
/// `lockstep::run` prints it and returns `kExitStopped`.
class Stopped : public Error {
 public:
  using Error::Error;
};

namespace detail {

/// One rank's error, thrown on all of them. The job's rank `origin` gets the blame.
class SharedError : public Error {
 public:
  SharedError(const std::string& message, int origin_rank) : Error(message), origin(origin_rank) {}

  int origin;
};

}  // namespace detail
}  // namespace lockstep
