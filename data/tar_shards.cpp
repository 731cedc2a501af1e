#include <lockstep/data/tar_shards.h>

#include <iomanip>
#include <ranges>

#include <lockstep/core/error.h>

namespace lockstep {

using detail::fail;

const std::string& TarSample::at(const std::string& extension) const {
  const auto found = files.find(extension);
  if (found == files.end()) {
    fail("it has no ", quote(extension), ", only [", printable(detail::join(std::views::keys(files))),
         "]. A sample's files must be neighbours, so if the tar is unsorted, make it with --sort=name");
  }
  return found->second;
}

int64_t TarSample::integer(const std::string& extension) const {
  std::istringstream text(at(extension));
  int64_t value = 0;
  if (!(text >> value) || !(text >> std::ws).eof())
    fail("its ", quote(extension), " is not a whole number, but ", quote(at(extension).substr(0, 40)));
  return value;
}

std::vector<std::filesystem::path> expand_shards(const std::string& pattern) {
  constexpr int64_t kMostShards = 10'000'000;
  const size_t open = pattern.find('{');
  if (open == std::string::npos) return {pattern};
  const size_t dots = pattern.find("..", open);
  const size_t close = pattern.find('}', open);
  const auto number = [&](size_t from, size_t to) {
    return dots < close && close != std::string::npos ? detail::parse_integer(pattern.substr(from, to - from))
                                                      : std::nullopt;
  };
  const int64_t first = number(open + 1, dots).value_or(-1);
  const int64_t last = number(dots + 2, close).value_or(-1);
  if (first < 0 || last < first) fail(quote(pattern), " has braces that are not a rising range, such as {000..127}");

  const std::vector<std::filesystem::path> endings = expand_shards(pattern.substr(close + 1));
  if (last - first >= kMostShards / std::ssize(endings))
    fail(quote(pattern), " names more than the limit of ", kMostShards, " shards");
  std::vector<std::filesystem::path> files;
  const int digits = pattern[open + 1] == '0' ? static_cast<int>(dots - open - 1) : 0;
  for (int64_t offset = 0; offset <= last - first; ++offset) {
    const std::string start =
        detail::concat(pattern.substr(0, open), std::setfill('0'), std::setw(digits), first + offset);
    for (const std::filesystem::path& ending : endings) files.emplace_back(start + ending.native());
  }
  return files;
}

}  // namespace lockstep
