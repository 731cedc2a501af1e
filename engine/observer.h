#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include <lockstep/core/trace.h>

namespace lockstep {
class Event;
}

namespace lockstep::detail {

struct Handler;

/// A part of an engine's run.
struct Part {
  enum class Kind : uint8_t { Fetch, Step, Handler };

  Kind kind;

  // For a handler.
  const Event* event = nullptr;
  const Handler* handler = nullptr;
  int64_t count = 0;  ///< The event's counter, which tells one firing from the next.
};

/// Sees the parts of one engine's runs begin and end, for a profiler. Parts nest when a step or a handler fires an
/// event.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void begin(const Part& part) = 0;

  /// It is called for a part that throws too.
  virtual void end(const Part& part) = 0;
};

/// Runs `work` as `part`, in sight of the observers and of the timeline.
template <class Name, class Work>
void observe(const std::vector<Observer*>& observers, const Part& part, const Name& name, const Work& work) {
  constexpr auto kSpanKinds = std::to_array({SpanKind::Data, SpanKind::Compute, SpanKind::Handler});
  const Span span(kSpanKinds[static_cast<size_t>(part.kind)], name);
  const size_t count = observers.size();  // The work may add one, which has not seen it begin.
  for (size_t i = 0; i < count; ++i) observers[i]->begin(part);
  const auto end = [&] {
    for (size_t i = count; i-- > 0;) observers[i]->end(part);
  };
  try {
    work();
  } catch (...) {
    end();
    throw;
  }
  end();
}

}  // namespace lockstep::detail
