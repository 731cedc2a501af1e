// What `wandb login`, `wandb offline` and `wandb init` have written.

#include <lockstep/core/log.h>
#include <lockstep/trackers/backends/wandb.h>
#include <lockstep/trackers/formats/append_file.h>
#include <lockstep/trackers/http/service.h>

namespace lockstep::detail {
namespace {

std::optional<std::string> contents_if_readable(const std::filesystem::path& path) {
  try {
    return contents_of(path);
  } catch (...) {
    return std::nullopt;
  }
}

std::string trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(" \t\r");
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r") + 1 - first);
}

/// Adds the section "default" of an INI file to `settings`, under the names of the matching variables.
void read_settings(const std::string& text, std::map<std::string, std::string>& settings) {
  bool is_default = false;
  for (const std::string& whole : split(text, '\n')) {
    const std::string line = trimmed(whole);
    if (line.starts_with('[')) is_default = line.starts_with("[default]") || line.starts_with("[DEFAULT]");
    const size_t sign = line.find_first_of("=:");
    if (!is_default || sign == std::string::npos) continue;
    std::string key = trimmed(line.substr(0, sign));
    for (char& letter : key) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
    settings["WANDB_" + key] = trimmed(line.substr(sign + 1));
  }
}

}  // namespace

std::string wandb_address_in(const Variables& variables) {
  return first_given({variables.get("WANDB_BASE_URL"), "https://api.wandb.ai"});
}

std::string wandb_api_key_in(const Variables& variables) {
  if (std::string key = variables.get("WANDB_API_KEY"); !key.empty()) return key;
  const AddressParts address = split_address(wandb_address_in(variables));
  const std::string server = address.port.empty() ? address.host : concat(address.host, ':', address.port);
  const std::string path = first_given({variables.get("NETRC"), variables.get("HOME") + "/.netrc"});
  std::istringstream netrc(contents_if_readable(path).value_or(""));
  std::string machine;
  for (std::string word; !server.empty() && netrc >> word;) {
    if (word == "default") machine.clear();
    if (word == "machine") netrc >> machine;
    if (word == "password" && netrc >> word && machine == server) return word;
  }
  return "";
}

Variables with_wandb_settings(Variables variables) {
  std::string global = first_given({variables.get("WANDB_CONFIG_DIR"), "~/.config/wandb"}) + "/settings";
  if (global.starts_with("~/")) global.replace(0, 1, variables.get("HOME"));
  std::error_code ignored;
  const std::string local = std::filesystem::exists(".wandb", ignored) ? ".wandb/settings" : "wandb/settings";

  std::map<std::string, std::string> settings;
  std::string unreadable;
  for (const std::string& path : {global, local}) {
    if (!std::filesystem::exists(path, ignored)) continue;
    const std::optional<std::string> text = contents_if_readable(path);
    if (!text) unreadable = path;
    read_settings(text.value_or(""), settings);
  }
  // Older clients wrote "disabled" for `wandb offline`.
  std::string& mode = settings["WANDB_MODE"];
  const std::string& disabled = settings["WANDB_DISABLED"];
  if (mode != "disabled" && (disabled == "true" || disabled == "True")) mode = "offline";
  const bool names_server = !variables.get("WANDB_BASE_URL").empty();
  for (const char* name : {"WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT"})
    variables.set(name, first_given({variables.get(name), settings[name]}));

  if (!unreadable.empty() && !names_server && variables.get("WANDB_MODE") != "disabled") {
    log::warning("W&B logs offline, since ", quote(unreadable),
                 " cannot be read and may name a server. Set WANDB_BASE_URL to log live");
    variables.set("WANDB_MODE", "offline");
  }
  return variables;
}

}  // namespace lockstep::detail
