#include <lockstep/handlers/checkpoint/store/lineage.h>

#include <random>

#include <lockstep/core/file.h>
#include <lockstep/formats/checkpoint_format.h>

namespace lockstep::detail {
namespace {

constexpr const char* kLineageFile = ".lineage";
constexpr const char* kTentativeEnding = "-tentative";

int64_t milliseconds_now() {
  return std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

std::optional<Lineage> Lineage::note_start(const std::filesystem::path& folder, bool has_copies, bool is_tentative) {
  const std::optional<Lineage> earlier = read(folder);
  if (!has_copies && !earlier) return std::nullopt;
  const int64_t now = milliseconds_now();
  const bool has_checkpoints = !list_checkpoints(folder).empty();
  const char* ending = is_tentative && !has_checkpoints ? kTentativeEnding : "";
  Lineage lineage{concat(now, '-', std::hex, std::random_device()(), ending), now};
  if (earlier && has_checkpoints) lineage = {earlier->run, std::max(earlier->start + 1, now), earlier->iteration};
  lineage.write(folder);
  return lineage;
}

bool Lineage::is_still_tentative(Seconds patience) const {
  const int64_t begun = std::max<int64_t>(0, parse_integer(run.substr(0, run.find('-'))).value_or(0));
  return run.ends_with(kTentativeEnding) && std::chrono::milliseconds(milliseconds_now() - begun) < patience;
}

std::string Lineage::text() const {
  return concat(run, ' ', start, ' ', iteration);
}

std::optional<Lineage> Lineage::parse(const std::string& text) {
  std::vector<std::string> words = split(text, ' ');
  if (words.size() == 2) words.emplace_back("0");  // Release 0.1.0 wrote no iteration.
  if (words.size() != 3 || !is_part_name(words[0])) return std::nullopt;
  const Lineage lineage{words[0], parse_integer(words[1]).value_or(-1), parse_integer(words[2]).value_or(-1)};
  return lineage.start < 0 || lineage.start == INT64_MAX || lineage.iteration < 0 ? std::nullopt
                                                                                  : std::optional(lineage);
}

std::optional<Lineage> Lineage::read(const std::filesystem::path& folder) {
  return parse(first_line_of(folder / kLineageFile));
}

void Lineage::write(const std::filesystem::path& folder) const {
  write_file(folder / kLineageFile, text() + '\n');
}

}  // namespace lockstep::detail
