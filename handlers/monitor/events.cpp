#include <lockstep/handlers/monitor/events.h>

#include <utility>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>

namespace lockstep::monitor {
namespace {

class FunctionHandler final : public torch::monitor::EventHandler {
 public:
  explicit FunctionHandler(std::function<void(const Event&)> function) : function_(std::move(function)) {}

  void handle(const Event& event) override {
    try {
      function_(event);
    } catch (...) {  // A Stat logs from its destructor, where an exception would end the process.
      log::warning("a handler of the event ", quote(event.name), " threw: ", detail::message_of());
    }
  }

 private:
  std::function<void(const Event&)> function_;
};

}  // namespace

void log_event(std::string name, EventData data) {
  torch::monitor::logEvent({std::move(name), std::chrono::system_clock::now(), std::move(data)});
}

Subscription::Subscription(std::function<void(const Event&)> handler) {
  if (!handler) detail::fail("a Subscription needs a handler");
  const auto held = std::make_shared<FunctionHandler>(std::move(handler));
  torch::monitor::registerEventHandler(held);
  registration_ = {nullptr, [held](void* /*nothing*/) { torch::monitor::unregisterEventHandler(held); }};
}

}  // namespace lockstep::monitor
