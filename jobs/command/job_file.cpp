#include <lockstep/jobs/command/job_file.h>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <optional>
#include <sstream>

#include <lockstep/core/error.h>

namespace lockstep::jobs {
namespace {

std::string line_of_job_file(int64_t index, const std::filesystem::path& file) {
  return detail::concat("line ", index + 1, " of ", quote(file.string()));
}

/// It takes the parser's events, and builds no tree in which aliases could multiply.
class SettingCollector final : public YAML::EventHandler {
 public:
  explicit SettingCollector(std::filesystem::path file) : file_(std::move(file)) {}

  std::vector<Setting> settings;

 private:
  static constexpr size_t kMostLevels = 4;
  static constexpr size_t kLongestValue = 4096;

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (open_) open_->is_null = true;
    if (!groups_.empty()) OnScalar(mark, "?", anchor, "");
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!anchored_.contains(anchor)) refuse(mark, "an alias may stand only for a single value");
    OnScalar(mark, "?", YAML::NullAnchor, anchored_.at(anchor));
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    if (groups_.empty()) refuse(mark, "a job file has lines of 'key: value', with a space after the colon");
    if (tag != "?" && tag != "!" && tag != "tag:yaml.org,2002:str" && tag != "tag:yaml.org,2002:float")
      refuse(mark, "the tag " + quote(tag) + " means nothing here. Put text that starts with ! in quotes");
    if (anchor != YAML::NullAnchor) anchored_[anchor] = text;
    if (text.size() + (open_ ? open_->text.size() : 0) > kLongestValue)
      refuse(mark, detail::concat("a key or a value may have ", kLongestValue, " bytes at most"));
    if (!open_) {
      open_ = {
          .key = groups_.back() + text, .place = line_of_job_file(mark.line, file_), .folder = file_.parent_path()};
      return;
    }
    open_->text += (open_->text.empty() ? "" : ",") + text;
    if (!open_->is_list) close();
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                       YAML::EmitterStyle::value /*style*/) override {
    if (!open_ || std::exchange(open_->is_list, true)) refuse(mark, "a list may be only the value of a key");
  }

  void OnSequenceEnd() override { close(); }

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {
    if (groups_.empty()) {
      if (std::exchange(has_document_, true)) refuse(mark, "a second document begins, but a file holds one job");
      groups_.emplace_back();
      return;
    }
    if (!open_ || open_->is_list || groups_.size() == kMostLevels) refuse(mark, "no keys can be nested here");
    groups_.push_back(open_->key + '.');
    open_.reset();
  }

  void OnMapEnd() override { groups_.pop_back(); }

  void close() {
    const auto [earlier, is_new] = places_.emplace(open_->key, open_->place);
    if (!is_new) throw Error(open_->place, ": ", quote(open_->key), " is already on ", earlier->second, ". Remove one");
    settings.push_back(*std::exchange(open_, std::nullopt));
  }

  [[noreturn]] void refuse(const YAML::Mark& mark, const std::string& reason) const {
    throw Error(line_of_job_file(mark.line, file_), open_ ? ", at " + quote(open_->key) : "", ": ", reason);
  }

  std::filesystem::path file_;
  std::vector<std::string> groups_;  ///< What the keys of each open mapping start with.
  std::optional<Setting> open_;      ///< It has its key, and waits for its value.
  bool has_document_ = false;
  std::map<YAML::anchor_t, std::string> anchored_;
  std::map<std::string, std::string> places_;
};

/// Refuses by name the blanks that look like spaces, and that YAML does not take for them.
std::vector<std::string> checked_lines_of(std::string_view text, const std::filesystem::path& file) {
  // yaml-cpp overlooks a quote that is never closed if the text ends with a line break.
  text = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  std::vector<std::string> lines = detail::split(text, text.find('\n') == std::string_view::npos ? '\r' : '\n');
  for (int64_t index = 0; index < std::ssize(lines); ++index) {
    const std::string& line = lines[index];
    const size_t start = line.find_first_not_of(" \t\r");
    if (start == std::string::npos || line[start] == '#') continue;
    if (line.find('\t') < start)
      throw Error(line_of_job_file(index, file), ": it is indented with a tab, and YAML allows only spaces");
    if (line.find("\u00a0") == start || line.find(":\u00a0") != std::string::npos)
      throw Error(line_of_job_file(index, file), ": it has a no-break space, as web pages do. Type a plain one");
  }
  return lines;
}

}  // namespace

std::vector<Setting> settings_in(std::string_view text, const std::filesystem::path& file) {
  if (text.find('\0') != std::string_view::npos)
    throw Error(quote(file.string()), " is not text in UTF-8, as a job file must be");
  const std::vector<std::string> lines = checked_lines_of(text, file);
  std::istringstream stream(detail::join(lines, "\n"));
  SettingCollector collector(file);
  try {
    YAML::Parser parser(stream);
    // At a stray comma, yaml-cpp finds empty documents without end.
    constexpr int kMostDocuments = 4;
    for (int documents = 0; parser.HandleNextDocument(collector); ++documents) {
      if (documents == kMostDocuments) throw Error(quote(file.string()), " is not one YAML document of 'key: value'");
    }
  } catch (const YAML::Exception& error) {
    const int64_t index = std::clamp<int64_t>(error.mark.line, 0, std::ssize(lines) - 1);
    throw Error(line_of_job_file(index, file), ": it is not valid YAML (", printable(error.msg),
                "). Up to there, look for a quote or a bracket that stays open, or a colon with no space after it. "
                "Put a value with ': ' in quotes");
  }
  return std::move(collector.settings);
}

}  // namespace lockstep::jobs
