#include <lockstep/distributed/parallel/model_identity.h>

#include <torch/nn/module.h>

#include <lockstep/core/text.h>

namespace lockstep::detail {
namespace {

struct ModuleLines {
  std::vector<std::string> graph;
  std::vector<std::string> dropout;
};

/// Empty if it says nothing about what the module computes.
std::string self_description(const torch::nn::Module& module) {
  std::ostringstream printed;
  printed.imbue(std::locale::classic());
  module.pretty_print(printed);
  if (printed.view() != module.name()) return printed.str();
  // That is the name of its class, which may change freely, unless there is nothing else to know the module by.
  if (!module.children().empty() || !module.parameters().empty() || !module.buffers().empty()) return "";
  const std::string name = module.name().substr(0, module.name().find('<'));
  return name.substr(name.rfind(':') + 1);
}

void list_modules(const torch::nn::Module& module, const std::string& path, ModuleLines& lines) {
  std::string text = self_description(module);
  const std::string place = path.empty() ? "" : quote(path) + " is ";
  const std::string kind = text.substr(0, text.find('('));
  if (kind.starts_with("torch::nn::") && kind.find("Dropout") != std::string::npos) {
    lines.dropout.push_back(place + text);
    text = kind;
  }
  // A program may synchronise them only on several ranks.
  if (kind.starts_with("torch::nn::BatchNorm") || kind.starts_with("lockstep::SyncBatchNorm")) text = "a batch norm";
  if (!text.empty()) lines.graph.push_back(place + text);
  for (const auto& child : module.named_children())
    list_modules(*child.value(), path.empty() ? child.key() : concat(path, '.', child.key()), lines);
}

}  // namespace

Identity model_identity(const ModuleAccess& module, const std::string& title) {
  Identity identity;
  if (const torch::nn::Module* root = module.torch_module()) {
    ModuleLines lines;
    list_modules(*root, "", lines);
    identity.set_list("the graph of " + title, std::move(lines.graph), IfChanged::Refuse);
    identity.set_list("the dropout of " + title, std::move(lines.dropout));
  }
  std::vector<std::string> frozen;
  for (const auto& [name, parameter] : module.parameters()) {
    if (!parameter.requires_grad()) frozen.push_back(quote(name));
  }
  identity.set_list("the frozen parameters of " + title, std::move(frozen), IfChanged::Restore);
  return identity;
}

}  // namespace lockstep::detail
