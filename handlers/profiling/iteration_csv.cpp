#include <lockstep/handlers/profiling/iteration_csv.h>

#include <fcntl.h>

#include <iomanip>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/formats/csv.h>

namespace lockstep::detail {
namespace {

void set_aside(const std::filesystem::path& file) {
  std::filesystem::path aside = file;
  for (int number = 1; exists(aside); ++number)
    aside.replace_filename(concat(file.stem().string(), '.', number, file.extension().string()));
  rename(file, aside);
  log::warning("the profile's columns have changed, so its earlier rows are now in ", quote(aside.string()));
}

}  // namespace

IterationCsv::IterationCsv(std::filesystem::path path, const std::vector<std::string>& columns, bool goes_on)
    : path_(std::move(path)), columns_(columns.size()) {
  std::string header = "epoch,iteration";
  for (const std::string& column : columns) header += ',' + csv_cell(printable(column));
  if (!goes_on || first_line_of(path_) != header) {
    if (goes_on && is_regular_file(path_)) set_aside(path_);
    write_file(path_, header + '\n');
  }
  file_ = Descriptor(open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  if (!file_) fail_with_errno("cannot write ", quote(path_.string()));
}

void IterationCsv::add(int64_t iteration, size_t column, Seconds duration) {
  rows_.try_emplace(iteration, columns_).first->second.at(column) += duration;
}

void IterationCsv::note_step(int64_t epoch, int64_t iteration) {
  write_row(iteration);
  epoch_ = epoch;
  iteration_ = iteration;
}

void IterationCsv::finish() {
  write_row(INT64_MAX);
}

/// Writes all the time before iteration `end` as the row of the latest step.
void IterationCsv::write_row(int64_t end) {
  if (iteration_ == 0) return;
  std::vector<Seconds> sums(columns_);
  for (; !rows_.empty() && rows_.begin()->first < end; rows_.erase(rows_.begin())) {
    for (size_t column = 0; column < columns_; ++column) sums[column] += rows_.begin()->second[column];
  }
  std::string line = concat(epoch_, ',', std::exchange(iteration_, 0));
  for (const Seconds sum : sums) line += concat(',', std::setprecision(7), sum.count());
  if (file_ && !write_all(file_.get(), line + '\n')) {
    log::warning("the profile in ", quote(path_.string()), " ends here: ", std::generic_category().message(errno));
    file_.close();
  }
}

}  // namespace lockstep::detail
