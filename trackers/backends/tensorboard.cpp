// TensorBoard's event files. The field numbers are those of its event.proto, summary.proto and plugin_data.proto.

#include <iomanip>
#include <numeric>

#include <lockstep/trackers/backends/built_in.h>
#include <lockstep/trackers/formats/append_file.h>
#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/protobuf.h>
#include <lockstep/trackers/formats/times.h>

namespace lockstep::detail {
namespace {

constexpr auto kCrcTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1U ^ (crc & 1U) * 0x82F63B78U;
    table[byte] = crc;
  }
  return table;
}();

/// `bytes`, followed by their masked CRC-32C.
std::string checksummed(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) crc = kCrcTable[(crc ^ static_cast<uint8_t>(byte)) & 0xFFU] ^ crc >> 8U;
  return bytes + little_endian(std::rotr(~crc, 15) + 0xA282EAD8U);
}

std::string framed(const Message& event) {
  return checksummed(little_endian(uint64_t{event.bytes().size()})) + checksummed(event.bytes());
}

std::string summary_event(double time, int64_t step, const Message& value) {
  return framed(Message().real(1, time).integer(2, step).message(5, Message().message(1, value)));
}

std::string version_event() {
  return framed(Message().real(1, wall_time()).text(3, "brain.Event:2"));
}

Message plugin_value(const std::string& tag, const std::string& plugin, const Message& content) {
  return Message().text(1, tag).message(9, Message().message(1, Message().text(1, plugin).message(2, content)));
}

Message parameter_value(const RunParameter& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return Message().integer(4, *flag ? 1 : 0);
  if (const auto* text = std::get_if<std::string>(&value)) return Message().text(3, *text);
  if (const auto* real = std::get_if<double>(&value)) return Message().real(2, *real);
  // Numbers are doubles there, which would round a large seed.
  const int64_t integer = std::get<int64_t>(value);
  constexpr int64_t kExact = int64_t{1} << 53U;
  return integer >= -kExact && integer <= kExact ? Message().real(2, static_cast<double>(integer))
                                                 : Message().text(3, std::to_string(integer));
}

class TensorBoard final : public Tracker {
 public:
  [[nodiscard]] std::string name() const override { return "tensorboard"; }
  [[nodiscard]] bool has_histograms() const override { return true; }

  std::string open(TrackerRun& run) override {
    const std::string label = run.name.empty() ? run.id : concat(slug(run.name, 100), '-', run.id);
    const std::filesystem::path folder = run.folder / slug(run.notes.try_emplace("folder", label).first->second, 200);
    prepare_folder(folder);
    // Each process writes a file of its own. They are read in the order of their names, whatever the clocks said.
    const auto earlier = std::distance(std::filesystem::directory_iterator(folder), {});
    stem_ = folder / concat("events.out.tfevents.", static_cast<int64_t>(run.start_time));
    file_ = AppendFile(concat(stem_, ".lockstep.", std::setw(6), std::setfill('0'), earlier));
    file_.append(version_event());
    return concat("To watch this run: tensorboard --logdir ", shell_word(run.folder.string()));
  }

  void write_scalars(std::span<const ScalarPoint> points) override {
    std::string events;
    for (const auto& [tag, step, time, value] : points)
      events += summary_event(time, step, Message().text(1, tag).single(2, static_cast<float>(value)));
    file_.append(events);
  }

  void write_histograms(std::span<const HistogramPoint> points) override {
    std::string events;
    for (const HistogramPoint& point : points) {
      const std::vector<double> counts(point.counts.begin(), point.counts.end());
      Message histogram;
      histogram.real(1, point.edges.front()).real(2, point.edges.back());
      histogram.real(3, std::accumulate(counts.begin(), counts.end(), 0.0))
          .real(4, point.sum)
          .real(5, point.sum_of_squares);
      histogram.reals(6, std::span(point.edges).subspan(1)).reals(7, counts);
      events += summary_event(point.time, point.step, Message().text(1, point.name).message(5, histogram));
    }
    file_.append(events);
  }

  void write_parameters(const RunParameters& parameters) override {
    Message start;
    for (const auto& [key, value] : parameters)
      start.message(1, Message().text(1, key).message(2, parameter_value(value)));
    write_hparams("start", Message().message(3, start));
  }

  /// The HParams plugin has no word for a stop, so the status is written as text too.
  void close(RunStatus status) override {
    constexpr int kStringType = 7;
    const int outcome = std::array{1, 2, 0}.at(static_cast<size_t>(status));
    write_hparams("end", Message().message(4, Message().integer(1, outcome)));
    const Message text = Message().integer(1, kStringType).message(2, Message()).text(8, to_string(status));
    file_.append(summary_event(wall_time(), 0, plugin_value("_lockstep_/status", "text", Message()).message(8, text)));
  }

 private:
  /// TensorBoard keeps the first such event that it reads. So the latest is also in a file whose name sorts first, for
  /// one that is started later.
  void write_hparams(const std::string& part, const Message& content) {
    const std::string event =
        summary_event(wall_time(), 0, plugin_value(concat("_hparams_/session_", part, "_info"), "hparams", content));
    file_.append(event);
    write_file(concat(stem_, ".hparams.", part), version_event() + event);
  }

  std::string stem_;
  AppendFile file_;
};

}  // namespace

std::shared_ptr<Tracker> make_tensorboard(const Variables& /*variables*/) {
  return std::make_shared<TensorBoard>();
}

}  // namespace lockstep::detail
