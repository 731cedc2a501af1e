// JSON Lines and CSV files.

#include <lockstep/formats/csv.h>
#include <lockstep/trackers/backends/built_in.h>
#include <lockstep/trackers/formats/append_file.h>
#include <lockstep/trackers/formats/record.h>
#include <lockstep/trackers/formats/times.h>

namespace lockstep::detail {
namespace {

class JsonLines final : public Tracker {
 public:
  [[nodiscard]] std::string name() const override { return "jsonl"; }
  [[nodiscard]] bool keeps_later_points() const override { return true; }
  [[nodiscard]] bool has_histograms() const override { return true; }

  std::string open(TrackerRun& run) override {
    file_ = AppendFile::of_lines(run.folder / (run.id + ".jsonl"));
    file_.append(concat(R"({"kind":"start","id":)", json_string(run.id), R"(,"project":)", json_string(run.project),
                        R"(,"name":)", json_string(run.name), R"(,"time":)", number_text(wall_time()), "}\n"));
    return concat("Logging to ", quote(file_.path().string()));
  }

  void write_scalars(std::span<const ScalarPoint> points) override { write(points); }
  void write_histograms(std::span<const HistogramPoint> points) override { write(points); }
  void write_parameters(const RunParameters& parameters) override { file_.append(json_line(parameters)); }

  void close(RunStatus status) override {
    file_.append(
        concat(R"({"kind":"end","status":")", to_string(status), R"(","time":)", number_text(wall_time()), "}\n"));
  }

 private:
  template <class Point>
  void write(std::span<const Point> points) {
    std::string lines;
    for (const Point& point : points) lines += json_line(point);
    file_.append(lines);
  }

  AppendFile file_;
};

class Csv final : public Tracker {
 public:
  [[nodiscard]] std::string name() const override { return "csv"; }
  [[nodiscard]] bool keeps_later_points() const override { return true; }

  std::string open(TrackerRun& run) override {
    run_ = &run;
    scalars_ = AppendFile::of_lines(folder() / "scalars.csv");
    if (scalars_.size() == 0) scalars_.append("name,step,time,value\n");
    write_status("running");
    return concat("Logging to ", quote(scalars_.path().string()));
  }

  void write_scalars(std::span<const ScalarPoint> points) override {
    std::string rows;
    for (const auto& [series, step, time, value] : points)
      rows += csv_cell(series) + ',' + std::to_string(step) + ',' + number_text(time) + ',' + number_text(value) + '\n';
    scalars_.append(rows);
  }

  void write_parameters(const RunParameters& parameters) override {
    std::string rows = "name,value\n";
    for (const auto& [key, value] : parameters) {
      const std::string text = parameter_text(value);
      rows += concat(csv_cell(key), ',', std::holds_alternative<std::string>(value) ? csv_cell(text) : text, '\n');
    }
    write_file(folder() / "parameters.csv", rows);
  }

  void close(RunStatus status) override { write_status(to_string(status)); }

 private:
  [[nodiscard]] std::filesystem::path folder() const { return run_->folder / run_->id; }

  void write_status(std::string_view status) const {
    write_file(folder() / "run.csv", concat("id,project,name,status\n", run_->id, ',', csv_cell(run_->project), ',',
                                            csv_cell(run_->name), ',', status, '\n'));
  }

  TrackerRun* run_ = nullptr;
  AppendFile scalars_;
};

}  // namespace

std::shared_ptr<Tracker> make_jsonl(const Variables& /*variables*/) {
  return std::make_shared<JsonLines>();
}

std::shared_ptr<Tracker> make_csv(const Variables& /*variables*/) {
  return std::make_shared<Csv>();
}

}  // namespace lockstep::detail
