#include <lockstep/models/summary.h>

#include <array>
#include <set>

#include <lockstep/core/sharding.h>
#include <lockstep/core/table.h>
#include <lockstep/core/text.h>
#include <lockstep/models/exported/model_file.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

using Rows = std::vector<std::vector<std::string>>;

Rows list_inputs_and_outputs(const exported::Program& program) {
  Rows rows;
  for (const exported::UserInput& input : program.check.inputs())
    rows.push_back({"input", input.path, input.is_integer ? "an integer" : describe_meta(input.meta)});
  for (const auto& [path, meta] : tensor_outputs(program)) rows.push_back({"output", path, describe_meta(meta)});
  return rows;
}

Rows list_sizes(const exported::ModelFile& file) {
  struct Total {
    const char* name;
    std::set<TensorId> tensors;
    double elements = 0;
    double bytes = 0;
  };
  std::array totals{Total{"trainable parameters"}, Total{"frozen parameters"}, Total{"buffers and constants"}};
  for (const auto* tensors : {&file.training.held, &file.unused}) {
    for (const exported::HeldInput& held : *tensors) {
      if (!held.tensor.defined()) continue;
      const bool is_parameter = held.kind == exported::HeldInput::Kind::Parameter;
      Total& total = totals.at(is_parameter ? (held.tensor.requires_grad() ? 0 : 1) : 2);
      if (!total.tensors.insert(id_of(held.tensor)).second) continue;
      total.elements += static_cast<double>(held.tensor.numel());
      total.bytes += static_cast<double>(held.tensor.numel()) * static_cast<double>(held.tensor.element_size());
    }
  }
  Rows rows{{"", "tensors", "elements", "MiB"}};
  for (const Total& total : totals)
    rows.push_back(
        {total.name, concat(total.tensors.size()), fixed(total.elements, 0), fixed(total.bytes / 0x1p20, 1)});
  return rows;
}

Rows list_memory(const exported::ModelFile& file, int64_t ranks) {
  constexpr int64_t kAdamMoments = 2;
  ModelMemory whole;
  std::set<TensorId> seen;
  for (const auto* tensors : {&file.training.held, &file.unused}) {
    for (const exported::HeldInput& held : *tensors) {
      const at::Tensor& tensor = held.tensor;
      if (held.kind != exported::HeldInput::Kind::Parameter || !tensor.defined()) continue;
      if (!seen.insert(id_of(tensor)).second) continue;
      const int64_t parts = tensor.is_complex() ? 2 : 1;
      if (tensor.requires_grad())
        whole.add_trainable(tensor.numel() * parts, tensor.element_size() / parts, kAdamMoments);
      if (!tensor.requires_grad()) whole.parameters += static_cast<double>(tensor.numel() * tensor.element_size());
    }
  }
  Rows rows{{"sharding", "parameters", "gradients", "state", "total"}};
  for (const Sharding sharding : {Sharding::Optimizer, Sharding::Gradients, Sharding::Parameters}) {
    const ModelMemory own = whole.for_each_of(ranks, sharding);
    std::vector<std::string>& row = rows.emplace_back(1, std::string(to_string(sharding)));
    for (const double bytes : {own.parameters, own.gradients, own.state, own.total()})
      row.push_back(fixed(bytes / 0x1p20, 1));
  }
  return rows;
}

std::string describe_evaluation(const exported::ModelFile& file) {
  if (file.has_evaluation_graph) return "eval() has a graph of its own";
  if (file.evaluation_obstacle.empty()) return "eval() runs the one graph without dropout and batch statistics";
  return "eval() is refused, since the one graph " + file.evaluation_obstacle;
}

}  // namespace

bool summarise_model(const std::filesystem::path& path, std::optional<int64_t> ranks, std::ostream& out) {
  const exported::ModelFile file = exported::read_model_file(path, {}, /*with_values=*/false);
  out << printable(path.string()) << ": a model from " << file.training.written_by << "\n\n"
      << format_table(list_inputs_and_outputs(file.training), 3) << '\n'
      << format_table(list_sizes(file)) << '\n';
  if (ranks) {
    out << "MiB on each of " << *ranks << (*ranks == 1 ? " rank" : " ranks") << " with AdamW, without activations:\n"
        << format_table(list_memory(file, *ranks)) << '\n';
  }
  if (!file.problems.empty()) {
    out << "This build cannot run it:\n  " << join(file.problems, "\n  ") << '\n';
    return false;
  }
  out << "This build can run all " << file.training.graph.nodes.size() << " nodes. " << describe_evaluation(file)
      << ".\n";
  if (!file.training.rewritten.empty()) out << "Rewritten for speed: " << join(file.training.rewritten) << ".\n";
  if (file.training.loss) out << "Its own loss " << file.training.loss_rule.description << ".\n";
  if (!file.part_in_evaluation.empty())
    out << "Training is refused, since " << printable(file.part_in_evaluation) << " was exported in eval() mode.\n";
  for (const std::string& caution : file.cautions) out << "Note that " << caution << ".\n";
  return true;
}

}  // namespace lockstep::detail
