#include <lockstep/trackers/logger.h>

#include <algorithm>
#include <numeric>

#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/engine/engine_base.h>
#include <lockstep/handlers/checkpoint/saving_event.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/trackers/delivery/session.h>

namespace lockstep {

Logger::Logger(const World& world, const LoggerOptions& options) {
  if (world.rank() != 0) return;
  const detail::LaunchInfo& launch = detail::Dispatch::job(world).launch();
  LoggerOptions own = options;
  // The other ranks wait for this one meanwhile, and must not give it up.
  if (world.size() > 1) own.finish_timeout = std::min(own.finish_timeout, world.timeout() / 2);
  session_ = std::make_shared<detail::LogSession>(own, detail::JobAttempt{launch.job_id, launch.attempt > 0});
  trackers_.resize(session_->tracker_count());
  std::iota(trackers_.begin(), trackers_.end(), 0);
}

void Logger::attach_to(EngineBase& trainer) const {
  if (!session_) return;
  using Stage = detail::LogSession::TrainerStage;
  session_->set_trainer_stage(Stage::Attached);
  trainer.hooks().before_run.emplace_back(
      [session = session_](EngineBase& /*engine*/) { session->set_trainer_stage(Stage::Run); });
  trainer.on(Event::Started, "Logger",
             [session = session_](const EngineBase& engine) { session->start(engine.state().resumed); });
  // A job that is killed resumes after this checkpoint, and will not log the points before it again.
  trainer.on(detail::kSavingCheckpoint, "Logger", [session = session_] { session->save_queues(); });
  for (const auto& [event, status] :
       {std::pair(Event::Completed, RunStatus::Finished), std::pair(Event::Interrupt, RunStatus::Stopped),
        std::pair(Event::ExceptionRaised, RunStatus::Failed)}) {
    trainer.on(event, "Logger", [session = session_, outcome = status] { session->expect_status(outcome); });
  }
}

void Logger::start(bool resume) const {
  if (session_) session_->start(resume);
}

void Logger::log_scalar(std::string_view name, double value, int64_t step) const {
  if (is_writing()) session_->log_scalar(trackers_, name, value, step);
}

void Logger::log_histogram(std::string_view name, const at::Tensor& values, int64_t step) const {
  if (!is_writing()) return;
  if (!values.defined() || values.is_complex() || values.layout() != at::kStrided)
    detail::fail("the histogram ", quote(name), " needs a dense tensor of real numbers");
  const at::Tensor numbers = detail::with_memory(values.detach().cpu().to(at::kDouble).contiguous());
  session_->log_histogram(trackers_, name, {numbers.const_data_ptr<double>(), static_cast<size_t>(numbers.numel())},
                          step);
}

void Logger::log_parameters(const RunParameters& parameters) const {
  if (is_writing()) session_->log_parameters(trackers_, parameters);
}

Logger Logger::only(std::string_view trackers) const {
  Logger narrowed = *this;
  if (session_) narrowed.trackers_ = session_->find_trackers(trackers);
  return narrowed;
}

bool Logger::flush(Seconds timeout) const {
  return !is_writing() || session_->flush(trackers_, timeout);
}

void Logger::finish(RunStatus status) const {
  if (session_) session_->finish(status);
}

}  // namespace lockstep
