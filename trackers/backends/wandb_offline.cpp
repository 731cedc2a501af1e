// The run file that `wandb sync` uploads. The field numbers are those of wandb_internal.proto.

#include <lockstep/trackers/backends/wandb.h>
#include <lockstep/trackers/formats/names.h>
#include <lockstep/trackers/formats/protobuf.h>
#include <lockstep/trackers/formats/record.h>
#include <lockstep/trackers/formats/times.h>
#include <lockstep/trackers/formats/wandb_file.h>

namespace lockstep::detail {
namespace {

class OfflineWandb final : public Wandb {
 public:
  using Wandb::Wandb;

  std::string open(TrackerRun& opened) override {
    choose_names(opened);
    const std::string root = variables.get("WANDB_DIR");
    const std::filesystem::path folder = (root.empty() ? run->folder : std::filesystem::path(root) / "wandb") /
                                         concat("offline-run-", format_time(run->start_time, "%Y%m%d_%H%M%S-"), id);
    prepare_folder(folder / "files");
    // A resumed run goes on in its file, in place of the exit record, and must then be uploaded again.
    const std::string path = folder / concat("run-", id, ".wandb");
    bool is_new = true;
    file_.emplace(path, [&](std::string_view record) {
      is_new = false;
      if (record.starts_with(Message().text(kHistory, "").bytes().front())) ++next_row;
      return !record.starts_with(Message().text(kExit, "").bytes().substr(0, 2));
    });
    std::filesystem::remove(path + ".synced");
    if (is_new) file_->append({record_of(kRun, description()), record_of(kMetric, Message().text(1, kStepKey))});
    return concat("Logging to W&B offline. To upload the run: wandb sync ", shell_word(folder.string()));
  }

  void write_parameters(const RunParameters& parameters) override {
    Row values;
    for (const auto& [key, value] : parameters) values[key_of("parameter", key)] = json_text(json_of(value));
    file_->append({record_of(kConfig, items(values))});
  }

  void close(RunStatus status) override {
    const auto runtime = static_cast<int64_t>(wall_time() - run->start_time);
    file_->append({record_of(kSummary, items({{"_lockstep_status", json_string(to_string(status))}})),
                   record_of(kExit, Message().integer(1, exit_code(status)).integer(2, runtime))});
  }

 private:
  static constexpr unsigned kHistory = 2, kSummary = 3, kConfig = 5, kMetric = 12, kRun = 17, kExit = 18;

  static std::string record_of(unsigned kind, const Message& content) {
    return Message().message(kind, content).bytes();
  }

  static Message items(const Row& row) {
    Message list;
    for (const auto& [key, value] : row) list.message(1, Message().text(1, key).text(16, value));
    return list;
  }

  [[nodiscard]] Message description() const {
    Message record;
    record.text(1, id).text(2, valid_utf8(entity)).text(3, project).text(8, valid_utf8(title));
    for (const auto& [field, variable] :
         {std::pair(6, "WANDB_RUN_GROUP"), {7, "WANDB_JOB_TYPE"}, {9, "WANDB_NOTES"}, {12, "WANDB_SWEEP_ID"}})
      record.text(field, valid_utf8(variables.get(variable)));
    for (const std::string& tag : tags) record.text(10, tag);
    return record.message(17, Message().integer(1, static_cast<int64_t>(run->start_time)));
  }

  void write_rows(const std::vector<Row>& rows, const Row& latest, const std::vector<std::string>& new_keys) override {
    std::vector<std::string> records;
    records.reserve(new_keys.size() + rows.size() + 1);
    for (const std::string& key : new_keys)
      records.push_back(record_of(kMetric, Message().text(1, key).text(4, kStepKey)));
    int64_t number = next_row;
    for (const Row& row : rows)
      records.push_back(record_of(kHistory, items(row).message(2, Message().integer(1, number++))));
    records.push_back(record_of(kSummary, items(latest)));
    file_->append(records);
  }

  std::optional<WandbFile> file_;
};

}  // namespace

std::shared_ptr<Tracker> make_offline_wandb(const Variables& settings) {
  return std::make_shared<OfflineWandb>(settings);
}

}  // namespace lockstep::detail
