#include <lockstep/core/log.h>

#include <array>
#include <atomic>
#include <memory>

#include <spdlog/details/null_mutex.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>

#include <lockstep/core/console.h>

namespace lockstep {
namespace {

std::atomic<int> this_rank = 0;
std::atomic<bool> all_ranks = false;
std::atomic<bool> leads_group = false;

/// Goes through the console, which does the locking and keeps the progress bar intact.
class ConsoleSink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    detail::console::write_line({message.payload.data(), message.payload.size()});
  }
  void flush_() override {}
};

spdlog::logger& logger() {
  // Never destroyed: threads may still log during exit.
  static const auto* const instance = new auto([] {
    auto registered = spdlog::get("lockstep");
    return registered ? registered : spdlog::create<ConsoleSink>("lockstep");
  }());
  return **instance;
}

spdlog::level::level_enum to_spdlog(log::Level level) {
  using namespace spdlog::level;
  return std::array{debug, info, warn, err, off}.at(static_cast<size_t>(level));
}

}  // namespace

void detail::set_log_rank(int rank) {
  this_rank = rank;
}

void detail::set_leads_group(bool leads) {
  leads_group.store(leads, std::memory_order_relaxed);
}

void detail::warn_for_all_ranks(std::string_view message) {
  if (this_rank == 0 || all_ranks || leads_group) log::write(log::Level::Warning, message);
}

void log::set_level(Level level) {
  logger().set_level(to_spdlog(level));
}

void log::set_all_ranks(bool enabled) {
  all_ranks = enabled;
}

void log::write(Level level, std::string_view message) {
  const bool tagged = level >= Level::Warning || all_ranks || (leads_group && this_rank != 0);
  if (!tagged && this_rank != 0) return;
  const std::string_view severity =
      std::array{"debug: ", "", "warning: ", "error: ", ""}.at(static_cast<size_t>(level));
  const std::string line =
      detail::concat(tagged ? detail::concat("[rank ", this_rank.load(), "] ") : "", severity, message);
  logger().log(to_spdlog(level), spdlog::string_view_t(line));
}

}  // namespace lockstep
