#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>

// The library marks what it is doing with Spans, which cost one load unless a timeline is recording.

namespace lockstep::detail {

enum class SpanKind : uint8_t {
  Data,
  Compute,
  Collective,  ///< One that holds up the training, whether by moving data or by waiting for other ranks.
  Background,  ///< A collective that runs beside the training.
  Handler,
};

/// Receives the spans of all threads.
class Tracer {
 public:
  virtual ~Tracer() = default;

  /// Returns what `end` is to be given.
  virtual uint64_t begin(SpanKind kind, std::string name) = 0;
  virtual void end(uint64_t span) noexcept = 0;

  /// A process has one at a time, which the caller keeps alive. Null removes it.
  static void install(const std::shared_ptr<Tracer>& tracer);
  static std::shared_ptr<Tracer> installed();

 private:
  friend class Span;
  static inline std::atomic<bool> is_installed = false;
};

class Span {
 public:
  /// `name` is a text, or a function that makes one.
  template <class Name>
  Span(SpanKind kind, const Name& name) {
    if (!Tracer::is_installed.load(std::memory_order_relaxed)) return;
    tracer_ = Tracer::installed();
    if (!tracer_) return;
    if constexpr (std::is_invocable_v<Name>) {
      id_ = tracer_->begin(kind, name());
    } else {
      id_ = tracer_->begin(kind, name);
    }
  }

  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;

  ~Span() {
    if (tracer_) tracer_->end(id_);
  }

 private:
  std::shared_ptr<Tracer> tracer_;
  uint64_t id_ = 0;
};

}  // namespace lockstep::detail
