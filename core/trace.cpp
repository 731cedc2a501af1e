#include <lockstep/core/trace.h>

#include <mutex>

namespace lockstep::detail {
namespace {

std::mutex tracer_mutex;
std::weak_ptr<Tracer> the_tracer;

}  // namespace

void Tracer::install(const std::shared_ptr<Tracer>& tracer) {
  const std::scoped_lock lock(tracer_mutex);
  the_tracer = tracer;
  is_installed = tracer != nullptr;
}

std::shared_ptr<Tracer> Tracer::installed() {
  const std::scoped_lock lock(tracer_mutex);
  return the_tracer.lock();
}

}  // namespace lockstep::detail
