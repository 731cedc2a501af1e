#include <algorithm>

#include <lockstep/core/file.h>
#include <lockstep/distributed/startup/meeting.h>
#include <lockstep/distributed/startup/secret.h>

namespace lockstep::detail {
namespace {

/// One start of a job's ranks.
struct TorchrunStart {
  int number = 0;
  std::string job_id;

  [[nodiscard]] std::string text() const { return concat(number, ' ', job_id); }

  static std::optional<TorchrunStart> parse(const std::string& text) {
    const size_t space = text.find(' ');
    const auto number = parse_integer(text.substr(0, space));
    if (space == std::string::npos || !number || *number < 0 || *number >= INT32_MAX) return std::nullopt;
    return TorchrunStart{static_cast<int>(*number), text.substr(space + 1)};
  }
};

/// Notes in the folder that each torchrun makes for itself, as JOB/attempt_N/LOCAL_RANK/error.json. It empties an
/// attempt's folder at each start, so a note there is from an earlier program of this start.
struct TorchrunNotes {
  std::filesystem::path of_start;
  std::filesystem::path of_job;

  static std::optional<TorchrunNotes> find() {
    const auto rank = std::filesystem::path(process_variable("TORCHELASTIC_ERROR_FILE").value_or("")).parent_path();
    std::error_code error;
    if (!rank.parent_path().filename().string().starts_with("attempt_") || !is_directory(rank, error))
      return std::nullopt;
    return TorchrunNotes{rank / "lockstep",
                         rank.parent_path().parent_path() / concat("lockstep-", rank.filename().string())};
  }

  [[nodiscard]] std::optional<TorchrunStart> present_start() const {
    if (auto start = TorchrunStart::parse(first_line_of(of_start))) return start;
    auto start = TorchrunStart::parse(first_line_of(of_job));
    if (start) ++start->number;
    return start;
  }
};

}  // namespace

void recall_torchrun_job(LaunchInfo& launch, Meeting& meeting) {
  const std::optional<TorchrunNotes> notes = TorchrunNotes::find();
  const std::optional<TorchrunStart> recalled = notes ? notes->present_start() : std::nullopt;
  const std::string agreed = meeting.decide(recalled ? recalled->text() : "", [&](const std::vector<std::string>& all) {
    // Without notes, only torchrun's own id would be the same at a restart.
    TorchrunStart latest{-1, notes ? random_token().substr(0, 16) : launch.job_id};
    for (const std::string& text : all) {
      if (const auto start = TorchrunStart::parse(text); start && start->number > latest.number) latest = *start;
    }
    latest.number = std::max(latest.number, launch.attempt);
    return latest.text();
  });
  const TorchrunStart start = TorchrunStart::parse(agreed).value_or(TorchrunStart());
  launch.attempt = start.number;
  launch.job_id = start.job_id;
  if (!notes) return;
  write_file(notes->of_start, agreed);
  write_file(notes->of_job, agreed);
}

}  // namespace lockstep::detail
