#include <lockstep/trackers/delivery/sender.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <map>
#include <ranges>

#include <lockstep/core/abandoned_threads.h>
#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/trackers/formats/append_file.h>
#include <lockstep/trackers/formats/json.h>

namespace lockstep::detail {
namespace {

using namespace std::chrono_literals;

constexpr size_t kBatchSize = 1000;
constexpr size_t kMostWarnings = 20;
constexpr auto kKeepAlivePeriod = 30s;
constexpr auto kTimeForStatus = 1s;
constexpr auto kTimeToGiveUp = 500ms;
constexpr Seconds kFirstPause{0.25};
constexpr Seconds kLongestPause{30};
constexpr Seconds kPauseAtEnd{0.5};

template <class Kind>
std::vector<Kind> unwrap(const std::vector<Record>& records) {
  std::vector<Kind> points;
  points.reserve(records.size());
  for (const Record& record : records) points.push_back(std::get<Kind>(record));
  return points;
}

/// Divides a batch into what a tracker gets in one call, and takes or refuses as a whole.
auto parts_of(const std::vector<Record>& records, bool by_series) {
  std::map<std::pair<size_t, std::string_view>, std::vector<Record>> by_key;
  for (const Record& record : records) {
    by_key[{record.index(), by_series ? series_of(record) : ""}].push_back(record);
  }
  return by_key;
}

/// A peer that hangs up must not end the process.
void block_signals() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

Sender::Sender(std::shared_ptr<Tracker> tracker, const SavedRun& run)
    : tracker_(std::move(tracker)),
      tracker_name_(tracker_->name()),
      notes_path_(run.file(tracker_name_ + ".json")),
      parameters_path_(run.file(tracker_name_ + ".parameters")),
      ledger_(run.file(tracker_name_ + ".sent")),
      backlog_(run.undelivered(tracker_name_)) {
  id = run.id;
  start_time = run.start_time;
  project = run.project;
  name = run.name;
  folder = run.folder / tracker_name_;
  const Json saved = json_object(contents_of(notes_path_));
  for (const auto& [key, value] : saved.items()) {
    if (value.is_string()) notes[key] = value;
  }
  saved_notes_ = notes;

  std::vector<uint64_t> logged = ledger_.read();
  const auto is_undelivered = [delivered = logged](const Record& record) {
    return !std::ranges::binary_search(delivered, fingerprint(record));
  };
  backlog_.recover(is_undelivered, [&](const Record& record) { logged.push_back(fingerprint(record)); });
  repeats_ = RepeatFilter(std::move(logged), tracker_->keeps_later_points());
}

std::shared_ptr<Sender> Sender::start(std::shared_ptr<Tracker> tracker, const SavedRun& run) {
  std::shared_ptr<Sender> sender(new Sender(std::move(tracker), run));
  sender->thread_ = std::thread([sender] { sender->work(); });
  return sender;
}

void Sender::push(const Record& record) {
  // Waking the thread costs more than queueing does, so it sleeps until its period ends or a batch is full.
  if (repeats_.is_repeat(record) || backlog_.push(record) != kBatchSize) return;
  const std::scoped_lock lock(mutex_);
  ++rounds_wanted_;
  changed_.notify_all();
}

std::optional<std::string> Sender::wait_for_start(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return stage_ != Stage::Opening || !problem_.empty(); });
  if (stage_ == Stage::Open) return std::nullopt;
  return problem_.empty() ? "it does not answer" : problem_;
}

bool Sender::flush(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  const uint64_t round = ++rounds_wanted_;
  changed_.notify_all();
  changed_.wait_until(lock, deadline, [&] { return rounds_done_ >= round || stage_ == Stage::Done; });
  return (rounds_done_ >= round || is_closed_) && !has_refused_;
}

void Sender::end(RunStatus status, Clock::time_point deadline) {
  const std::scoped_lock lock(mutex_);
  status_ = status;
  deadline_ = std::min(deadline_, deadline);
  changed_.notify_all();
}

void Sender::wait_for_end(const std::string& what_sends_it) {
  std::unique_lock lock(mutex_);
  const Clock::time_point last_moment = deadline_ + kTimeForStatus + kTimeToGiveUp;
  const bool has_ended = changed_.wait_until(lock, last_moment, [&] { return stage_ == Stage::Done; });
  const std::string problem = problem_.empty() ? "it was too slow" : problem_;
  const bool is_closed = is_closed_;
  lock.unlock();
  if (has_ended) {
    thread_.join();
  } else {
    has_abandoned_threads = true;
    thread_.detach();
  }

  // A batch that was cut short may have arrived in part.
  std::optional<std::vector<uint64_t>> delivered;
  const Backlog::Remains remains = backlog_.close([&](const Record& record) {
    if (!delivered) delivered = ledger_.read();
    return !std::ranges::binary_search(*delivered, fingerprint(record));
  });
  if (remains.kept > 0) {
    log::warning(tracker_name_, " did not take ", remains.kept, " records of the run ", id, " (", problem,
                 "). They are kept in ", quote(backlog_.path().string()), ". ", what_sends_it);
  } else if (!is_closed) {
    log::warning(tracker_name_, " did not take the end of the run ", id, " (", problem, "). Its files are in ",
                 quote(folder.string()));
  }
  if (remains.lost > 0) log::warning(remains.lost, " records for ", tracker_name_, " are lost: ", remains.why_lost);
}

void Sender::pause_before_retry(const std::string& reason, Seconds at_least) {
  save_notes();
  report(reason);
  const Seconds backoff = std::min(kFirstPause * std::exp2(std::min(failures_in_a_row_++, 16)), kLongestPause);
  const Clock::time_point start = Clock::now();
  const auto after = [&](Seconds pause) {
    return start + std::chrono::duration_cast<Clock::duration>(std::max(pause, at_least));
  };

  std::unique_lock lock(mutex_);
  // A tracker that never answered gets one more try at the end, not the whole timeout.
  if (status_ && stage_ == Stage::Opening) throw Error(reason);
  if (!changed_.wait_until(lock, after(backoff), [&] { return status_.has_value(); })) return;
  changed_.wait_until(lock, std::min(after(kPauseAtEnd), deadline_), [] { return false; });
  if (Clock::now() >= deadline_) throw Error(reason);
}

bool Sender::is_out_of_time() const {
  const std::scoped_lock lock(mutex_);
  return Clock::now() >= deadline_;
}

void Sender::warn_once(const std::string& message) {
  if (warnings_.size() < kMostWarnings && warnings_.insert(message).second) log::warning(tracker_name_, ": ", message);
}

void Sender::work() {
  block_signals();
  std::string where;
  if (attempt([&] { where = tracker_->open(*this); })) {
    if (!where.empty()) log::info(where);
    move_to(Stage::Open);
    attempt([&] { deliver(); });

    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return status_.has_value(); });
    stage_ = Stage::Closing;
    deadline_ += kTimeForStatus;
    const RunStatus status = *status_;
    lock.unlock();
    const bool is_closed = attempt([&] { tracker_->close(status); });
    lock.lock();
    is_closed_ = is_closed;
  }
  move_to(Stage::Done);
}

/// Writes batches until the run has ended and the queue is empty, or the time is up.
void Sender::deliver() {
  const Seconds period = tracker_->batch_period();
  Clock::time_point last_kept_alive = Clock::now();
  for (bool has_more = true; !is_out_of_time();) {
    std::unique_lock lock(mutex_);
    if (!has_more) changed_.wait_for(lock, period, [&] { return status_ || rounds_wanted_ > rounds_done_; });
    const uint64_t round = rounds_wanted_;
    const bool is_last = status_.has_value();
    lock.unlock();

    const Backlog::Batch batch = backlog_.front(kBatchSize);
    write(batch.records);
    backlog_.pop(batch.count);
    has_more = batch.has_more;
    if (!has_more) {
      lock.lock();
      rounds_done_ = round;
      changed_.notify_all();
      lock.unlock();
      if (is_last) return;
    }
    if (!is_last && Clock::now() - last_kept_alive >= kKeepAlivePeriod) {
      attempt([&] { tracker_->keep_alive(); });
      last_kept_alive = Clock::now();
    }
  }
}

void Sender::write(const std::vector<Record>& records) {
  std::vector<Record> refused;
  const auto parts = parts_of(records, tracker_->takes_one_series_at_a_time());
  for (const std::vector<Record>& part : std::views::values(parts)) {
    ledger_.reserve(part.size());
    if (attempt([&] { write_kind(part); })) {
      std::vector<uint64_t> fingerprints(part.size());
      std::ranges::transform(part, fingerprints.begin(), fingerprint);
      ledger_.add(fingerprints);
      continue;
    }
    const std::scoped_lock lock(mutex_);
    has_refused_ = true;
    if (Clock::now() >= deadline_) throw Error(problem_);
    refused.insert(refused.end(), part.begin(), part.end());
  }
  // Only now, since a batch that is cut short stays in the queue, and these would be kept twice.
  if (!refused.empty()) backlog_.set_aside(refused);
}

void Sender::write_kind(const std::vector<Record>& records) {
  if (std::holds_alternative<ScalarPoint>(records.front())) {
    tracker_->write_scalars(unwrap<ScalarPoint>(records));
  } else if (std::holds_alternative<HistogramPoint>(records.front())) {
    tracker_->write_histograms(unwrap<HistogramPoint>(records));
  } else {
    write_parameters(unwrap<RunParameters>(records));
  }
}

/// Some trackers can only replace the whole set, so each gets all of it.
void Sender::write_parameters(const std::vector<RunParameters>& additions) {
  const std::optional<Record> saved = parse_record(contents_of(parameters_path_));
  RunParameters all = saved ? std::get<RunParameters>(*saved) : RunParameters();
  for (const RunParameters& addition : additions) {
    for (const auto& [key, value] : addition) all[key] = value;
  }
  tracker_->write_parameters(all);
  write_file(parameters_path_, json_line(all));
}

bool Sender::attempt(const std::function<void()>& action) {
  bool succeeded = true;
  try {
    action();
    failures_in_a_row_ = 0;
  } catch (...) {
    report(message_of());
    succeeded = false;
  }
  save_notes();
  return succeeded;
}

/// Only the first problem is told at once. The warning at the end has the last.
void Sender::report(const std::string& problem) {
  std::unique_lock lock(mutex_);
  const bool is_news = problem_.empty() && !status_;
  const bool at_start = stage_ == Stage::Opening;
  problem_ = problem.empty() ? "it failed" : problem;
  changed_.notify_all();
  lock.unlock();
  if (is_news) {
    log::warning(at_start ? "cannot start logging to " : "cannot log to ", tracker_name_, ": ", problem,
                 ". Training goes on, and its points are kept");
  }
}

void Sender::save_notes() {
  if (notes == saved_notes_) return;
  try {
    write_file(notes_path_, json_text(notes));
    saved_notes_ = notes;
  } catch (...) {
    warn_once(message_of());
  }
}

void Sender::move_to(Stage stage) {
  const std::scoped_lock lock(mutex_);
  stage_ = stage;
  changed_.notify_all();
}

}  // namespace lockstep::detail
