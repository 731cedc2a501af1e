#include <lockstep/trackers/delivery/session.h>

#include <algorithm>
#include <cmath>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/trackers/backends/built_in.h>
#include <lockstep/trackers/delivery/sender.h>
#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/record.h>
#include <lockstep/trackers/formats/times.h>

namespace lockstep::detail {
namespace {

constexpr size_t kMostPointsBeforeStart = 100'000;
constexpr Seconds kTimeToStart{30};

// A scheduler follows its signal with SIGKILL, and the ranks of a failed job have five seconds to end.
constexpr Seconds kTimeAfterStop{10};
constexpr Seconds kTimeAfterFailure{2.5};

constexpr const char* kSentByResuming = "Resuming the run sends them, until a new run starts in its folder";
constexpr const char* kSentByNextJob =
    "The next job that logs to this tracker, on the same server and in the same folder, sends them";

Sender::Clock::time_point from_now(Seconds wait) {
  return Sender::Clock::now() + std::chrono::duration_cast<Sender::Clock::duration>(std::min(wait, Seconds(1e8)));
}

std::string checked_name(std::string_view name) {
  if (name.empty()) fail("cannot log a value without a name");
  return valid_utf8(name);
}

RunParameter portable(const RunParameter& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return valid_utf8(*text);
  if (const auto* real = std::get_if<double>(&value); real != nullptr && !std::isfinite(*real))
    return number_text(*real);
  return value;
}

LoggerOptions checked(LoggerOptions options) {
  if (!(options.finish_timeout > Seconds(0))) fail("a Logger's finish_timeout must be more than 0");
  options.project = valid_utf8(options.project);
  options.run_name = valid_utf8(options.run_name);
  return options;
}

}  // namespace

LogSession::LogSession(LoggerOptions options, JobAttempt attempt)
    : options_(checked(std::move(options))), attempt_(std::move(attempt)) {
  std::vector<std::shared_ptr<Tracker>> trackers = make_built_in_trackers(options_.trackers, options_.variables);
  const size_t built_in = trackers.size();
  trackers.insert(trackers.end(), options_.own_trackers.begin(), options_.own_trackers.end());
  for (const auto& tracker : trackers) {
    if (!tracker) fail("one of a Logger's own_trackers is null");
    const std::string name = tracker->name();
    if (name.empty() || name != slug(name, 100))
      fail("a tracker cannot be named ", quote(name), ": that names its folder, so use letters, digits, '_' and '-'");
    if (std::ranges::count(trackers_, name, &Destination::name) > 0) fail("a Logger has ", quote(name), " twice");
    if (options_.folder.empty()) fail("a Logger needs a folder");
    prepare_folder(options_.folder / name);
    const bool serves_earlier_runs =
        trackers_.size() < built_in && !is_given_a_run(name, Variables(options_.variables));
    trackers_.push_back({tracker, name, tracker->has_histograms(), serves_earlier_runs});
  }
}

LogSession::~LogSession() {
  const bool is_unwinding = std::uncaught_exceptions() > exceptions_at_birth_;
  try {
    finish(is_unwinding && expected_status_ == RunStatus::Finished ? RunStatus::Failed : expected_status_);
  } catch (...) {
    log::warning("cannot end the logged run: ", message_of());
  }
}

LogSession::Targets LogSession::find_trackers(std::string_view names) const {
  const std::vector<std::string> wanted = tracker_names_in(names);
  Targets found;
  for (size_t i = 0; i < trackers_.size(); ++i) {
    if (std::ranges::count(wanted, trackers_[i].name) > 0) found.push_back(i);
  }
  // A built-in tracker may be absent, since the list often comes from a flag. Anything else is a slip.
  for (const std::string& name : wanted) {
    if (std::ranges::count(trackers_, name, &Destination::name) == 0) check_built_in(name);
  }
  return found;
}

void LogSession::set_trainer_stage(TrainerStage stage) {
  const std::scoped_lock lock(mutex_);
  trainer_stage_ = std::max(trainer_stage_, stage);
}

void LogSession::start(bool resume) {
  const std::scoped_lock lock(mutex_);
  if (has_finished_) return;
  if (resume && std::exchange(has_assumed_new_run_, false)) {
    log::warning(
        "this job resumes, but its logged run does not: points that were logged earlier have started a new run in ",
        quote(options_.folder.string()), ". Call the Logger's attach_to or start before logging");
  }
  start_senders(resume);
}

/// For points that can wait no longer to learn whether the job resumes.
void LogSession::start_unasked() {
  if (has_started_) return;
  start_senders(trainer_stage_ == TrainerStage::Run);
  has_assumed_new_run_ = run_ && run_->is_new();
}

void LogSession::start_senders(bool resume) {
  if (has_started_) return;
  if (trackers_.empty()) {
    has_started_ = true;
    if (!resume && !options_.folder.empty()) RunFolder::forget_run(options_.folder);
    return;
  }
  if (!run_) run_.emplace(options_.folder, resume, attempt_);
  run_->describe(options_.project, options_.run_name, RunStatus::Failed);
  while (senders_.size() < trackers_.size()) {
    Destination& destination = trackers_[senders_.size()];
    run_->note_destination(*destination.tracker);
    senders_.push_back(Sender::start(destination.tracker, run_->current()));
    for (const Record& record : std::exchange(destination.waiting, {})) senders_.back()->push(record);
  }
  has_started_ = true;
  send_earlier_runs(run_->earlier());

  const auto deadline = from_now(kTimeToStart);
  for (size_t i = 0; options_.required && i < senders_.size(); ++i) {
    if (const auto problem = senders_[i]->wait_for_start(deadline))
      fail("cannot start logging to ", trackers_[i].name, ", which is required: ", *problem);
  }
}

void LogSession::send_earlier_runs(const std::vector<SavedRun>& runs) {
  for (const SavedRun& run : runs) {
    for (const Destination& destination : trackers_) {
      if (!destination.serves_earlier_runs || !run.has_undelivered(destination.name)) continue;
      try {
        const std::shared_ptr<Tracker> tracker = make_built_in_trackers(destination.name, options_.variables).at(0);
        const std::filesystem::path note = run.destination_file(destination.name);
        if (const std::string meant = first_line_of(note); meant != tracker->destination()) {
          log::info("What the earlier run ", run.id, " left undelivered stays in ",
                    quote(run.undelivered(destination.name).string()), ", since it is for ",
                    meant.empty() ? "no server that is known" : quote(meant), ". To have the next job send it, write ",
                    quote(tracker->destination()), " to ", quote(note.string()));
          continue;
        }
        log::info("Sending to ", destination.name, " what the earlier run ", run.id, " left undelivered");
        const auto sender = Sender::start(tracker, run);
        sender->end(run.status, from_now(options_.finish_timeout));
        earlier_senders_.emplace_back(sender, run.status);
      } catch (...) {
        log::warning("cannot send what the run ", run.id, " left undelivered: ", message_of());
      }
    }
  }
}

void LogSession::add(const Targets& targets, const Record& record) {
  if (has_finished_) fail("cannot log to a Logger after its finish()");
  if (!has_started_ && !std::holds_alternative<RunParameters>(record) && ++waiting_points_ > kMostPointsBeforeStart)
    start_unasked();
  for (const size_t target : targets) {
    if (target < senders_.size()) {
      senders_[target]->push(record);
    } else {
      trackers_[target].waiting.push_back(record);
    }
  }
}

void LogSession::log_scalar(const Targets& targets, std::string_view name, double value, int64_t step) {
  const Record record = ScalarPoint{checked_name(name), step, wall_time(), value};
  const std::scoped_lock lock(mutex_);
  add(targets, record);
}

void LogSession::log_histogram(const Targets& targets, std::string_view name, std::span<const double> values,
                               int64_t step) {
  for (const size_t target : targets) {
    if (trackers_[target].has_histograms) continue;
    fail("cannot log the histogram ", quote(name), ": ", trackers_[target].name,
         " has no histograms. Choose trackers that do, as in logger.only(\"tensorboard\")");
  }
  HistogramPoint point{checked_name(name), step, wall_time()};
  const size_t counted = fill_histogram(point, values);

  const std::scoped_lock lock(mutex_);
  if (counted < values.size() && !std::exchange(has_warned_of_values_, true))
    log::warning("histograms leave out NaN and infinity, which ", quote(name), " holds at step ", step);
  if (counted > 0) add(targets, point);
}

void LogSession::log_parameters(const Targets& targets, const RunParameters& parameters) {
  RunParameters cleaned;
  for (const auto& [name, value] : parameters) cleaned[checked_name(name)] = portable(value);
  const std::scoped_lock lock(mutex_);
  if (!cleaned.empty()) add(targets, cleaned);
}

void LogSession::save_queues() {
  const std::scoped_lock lock(mutex_);
  for (const auto& sender : senders_) sender->save_queue();
}

bool LogSession::flush(const Targets& targets, Seconds timeout) {
  std::unique_lock lock(mutex_);
  if (!has_finished_ && waiting_points_ > 0 && trainer_stage_ == TrainerStage::None) start_unasked();
  if (!has_started_) return std::ranges::all_of(targets, [&](size_t i) { return trackers_[i].waiting.empty(); });
  lock.unlock();  // The senders no longer change.
  const auto deadline = from_now(timeout);
  bool is_flushed = true;
  for (const size_t target : targets) is_flushed = senders_[target]->flush(deadline) && is_flushed;
  return is_flushed;
}

void LogSession::expect_status(RunStatus status) {
  if (status != RunStatus::Finished) save_queues();  // The process may be killed before it has unwound.
  const std::scoped_lock lock(mutex_);
  expected_status_ = status;
}

void LogSession::finish(RunStatus status) {
  std::unique_lock lock(mutex_);
  if (std::exchange(has_finished_, true)) return;
  // A trainer that ran without starting was either resumed past its limits, or refused. The folder's run must survive.
  const bool has_parameters = std::ranges::any_of(trackers_, [](const auto& one) { return !one.waiting.empty(); });
  const bool has_trainer = trainer_stage_ != TrainerStage::None;
  const bool has_failed = status == RunStatus::Failed;
  std::exception_ptr failure;
  try {
    if (waiting_points_ > 0 ? !has_trainer || !has_failed : has_parameters && !has_trainer && !has_failed)
      start_unasked();
  } catch (...) {
    failure = std::current_exception();
  }
  // The process may be killed while it waits.
  for (const auto& sender : senders_) sender->save_queue();
  if (run_) run_->describe(options_.project, options_.run_name, status);
  lock.unlock();

  Seconds patience = options_.finish_timeout;
  if (status != RunStatus::Finished)
    patience = std::min(patience, status == RunStatus::Stopped ? kTimeAfterStop : kTimeAfterFailure);
  for (const auto& sender : senders_) sender->end(status, from_now(patience));
  for (const auto& [sender, its_status] : earlier_senders_) sender->end(its_status, from_now(patience));
  for (size_t i = 0; i < senders_.size(); ++i)
    senders_[i]->wait_for_end(trackers_[i].serves_earlier_runs ? kSentByNextJob : kSentByResuming);
  for (const auto& [sender, its_status] : earlier_senders_) sender->wait_for_end(kSentByNextJob);
  lock.lock();
  run_.reset();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lockstep::detail
