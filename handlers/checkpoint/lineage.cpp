#include <lockstep/handlers/checkpoint/lineage.h>

#include <random>

#include <lockstep/core/checkpoint_format.h>
#include <lockstep/core/file.h>

namespace lockstep::detail {
namespace {

constexpr const char* kLineageFile = ".lineage";

}  // namespace

Lineage Lineage::note_start(const std::filesystem::path& folder, bool has_copies) {
  using std::chrono::milliseconds;
  const int64_t now = std::chrono::floor<milliseconds>(std::chrono::system_clock::now().time_since_epoch()).count();
  const std::optional<Lineage> earlier = read(folder);
  Lineage lineage{concat(now, '-', std::hex, std::random_device()()), now};
  if (earlier && !list_checkpoints(folder).empty()) lineage = {earlier->run, std::max(earlier->start + 1, now)};
  if (has_copies || earlier) lineage.write(folder);
  return lineage;
}

std::string Lineage::text() const {
  return concat(run, ' ', start);
}

std::optional<Lineage> Lineage::parse(const std::string& text) {
  const std::vector<std::string> words = split(text, ' ');
  const std::optional<int64_t> count = words.size() == 2 ? parse_integer(words[1]) : std::nullopt;
  if (!count || *count < 0 || *count == INT64_MAX || !is_part_name(words[0])) return std::nullopt;
  return Lineage{words[0], *count};
}

std::optional<Lineage> Lineage::read(const std::filesystem::path& folder) {
  return parse(first_line_of(folder / kLineageFile));
}

void Lineage::write(const std::filesystem::path& folder) const {
  write_file(folder / kLineageFile, text() + '\n');
}

}  // namespace lockstep::detail
