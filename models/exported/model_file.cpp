#include <lockstep/models/exported/model_file.h>

#include <algorithm>
#include <map>
#include <set>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/models/exported/aliases.h>
#include <lockstep/models/exported/archive.h>
#include <lockstep/models/exported/interpreter.h>
#include <lockstep/models/exported/loss_rule.h>
#include <lockstep/models/exported/modes.h>
#include <lockstep/models/exported/program.h>
#include <lockstep/models/exported/stored_tensors.h>
#include <lockstep/models/rewrites/dataflow.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

/// Where lockstep_export puts the archive of the evaluation graph, less its weights. PyTorch passes over it.
constexpr const char* kEvaluationFolder = "evaluation/";

/// Where it lists the parameters of `forward`.
constexpr const char* kSignatureRecord = "extra/parameters.json";

/// `torch.export.save` calls its program "model". Other writers choose the name.
std::string program_name(const Archive& archive) {
  if (archive.names().contains("data.pkl")) {
    fail(
        "it is a pickle from torch.save or TorchScript. Write the model with lockstep_export.export or "
        "torch.export.save");
  }
  if (!archive.names().contains("archive_format") || archive.text("archive_format") != "pt2")
    fail("it is not an archive that torch.export.save of PyTorch 2.11 to 2.16 wrote");
  if (const std::string version = archive.text("archive_version"); version != "0")
    fail("it is an archive of the newer version ", quote(version.substr(0, 10)), ". Use a newer Lockstep");
  if (archive.names().contains("byteorder") && archive.text("byteorder") != "little") fail("it is not little-endian");

  std::vector<std::string> names;
  for (const std::filesystem::path record : archive.names()) {
    if (record.parent_path() == "models" && record.extension() == ".json") names.push_back(record.stem());
  }
  if (std::ranges::count(names, "model") > 0) return "model";
  if (names.empty()) fail("it holds no graph. AOTInductor's packages cannot be trained, so use torch.export.save");
  if (names.size() > 1) fail("it holds the programs ", printable(join(names)), ". Save the one to train by itself");
  return names.front();
}

void check_fits(const HeldInput& held, const Graph& graph) {
  const ValueId id = graph.inputs[held.place];
  if (id == kNoValue) fail("it is damaged: the graph does not take ", quote(held.name), " as a tensor");
  const TensorMeta& meta = graph.values[id].meta;
  const auto is_same = [](const Size& size, int64_t stored) { return !size.is_fixed || size.example == stored; };
  if (meta.type != held.tensor.scalar_type() || !std::ranges::equal(meta.sizes, held.tensor.sizes(), is_same)) {
    fail("it is damaged: ", quote(held.name), " is stored as ", describe(held.tensor), ", but the graph takes ",
         describe_meta(meta));
  }
}

/// Gives each held input the tensor of its name: a constant from `constants`, and any other from `state`.
void supply_tensors(Program& program, const StoredTensors& state, const StoredTensors& constants, bool may_lack) {
  std::set<std::string> names;
  for (HeldInput& held : program.held) {
    if (!names.insert(held.name).second) fail("it is damaged: its signature names ", quote(held.name), " twice");
    const StoredTensors& source = held.kind == HeldInput::Kind::Constant ? constants : state;
    const auto stored = source.find(held.name);
    if (stored == source.end() && may_lack) continue;
    if (stored == source.end()) fail("it is damaged: it has no values for ", quote(held.name));
    held.tensor = stored->second.tensor;
    held.stays_on_cpu = stored->second.exported_on != program.exported_on;
    check_fits(held, program.graph);
  }
}

std::vector<HeldInput> unused_weights(const Program& program, StoredTensors weights) {
  for (const HeldInput& held : program.held) weights.erase(held.name);
  std::vector<HeldInput> unused;
  for (const auto& [name, stored] : weights) {
    unused.push_back(
        {name, stored.is_parameter ? HeldInput::Kind::Parameter : HeldInput::Kind::Buffer, 0, stored.tensor});
  }
  return unused;
}

/// Drops the outputs beside the loss and its weight, and the nodes that only those need. What writes or draws random
/// numbers stays.
void keep_only_loss(Program& program) {
  Graph& graph = program.graph;
  for (size_t place = 0; place < graph.outputs.size(); ++place) {
    if (place != program.loss && place != program.loss_rule.weight_output) graph.outputs[place] = {};
  }
  const Dataflow flow(graph);
  std::set<size_t> without_effect;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    const Node& node = graph.nodes[place];
    bool stays = !flow.is_plain(place) || node.op->hasTag(at::Tag::nondeterministic_seeded);
    for (const Operand& input : node.inputs)
      input.for_each_value([&](ValueId id) { stays = stays || std::ranges::binary_search(flow.writes(id), place); });
    if (!stays) without_effect.insert(place);
  }
  remove_unused(graph, without_effect);
}

void rewrite_and_plan(Program& program, const ExportedModelOptions& options) {
  rewrite_for_speed(program, options.rewrites);
  make_portable(program.graph);
  plan_lifetimes(program.graph);
  const Aliases aliases(program.graph);
  std::vector<ValueId> buffers;
  for (HeldInput& held : program.held) {
    held.is_written = aliases.last_write(program.graph.inputs[held.place]).has_value();
    if (held.kind != HeldInput::Kind::Parameter) buffers.push_back(program.graph.inputs[held.place]);
  }
  if (options.recompute) plan_recomputation(program.graph, buffers);
}

/// Returns whether the program has a batch norm that uses a batch's statistics.
bool prepare_to_run(Program& program, const ExportedModelOptions& options) {
  if (options.batch_norm == BatchNormMode::Frozen) freeze_batch_norms(program);
  const bool has_batch_norm = route_batch_norms(program, options.batch_norm == BatchNormMode::Synchronized);
  choose_loss_rule(program, options.loss_counts_by_rows);
  std::optional<Program> for_loss;
  if (program.loss && program.graph.outputs.size() > (program.loss_rule.weight_output ? 2 : 1)) for_loss = program;
  rewrite_and_plan(program, options);
  if (for_loss) {
    keep_only_loss(*for_loss);
    rewrite_and_plan(*for_loss, options);
    program.loss_graph = std::move(for_loss->graph);
    for (const std::string& rewrite : for_loss->rewritten) {
      const auto is_same = [&](const std::string& it) { return it.starts_with(rewrite.substr(0, rewrite.find('('))); };
      if (std::ranges::none_of(program.rewritten, is_same))
        program.rewritten.push_back(rewrite + " for the loss alone");
    }
  }
  return has_batch_norm;
}

/// Each graph has its own constants, but evaluation must see what training writes to a module's plain attribute.
void share_written_constants(ModelFile& file) {
  std::map<std::string, HeldInput*> in_evaluation;
  for (HeldInput& held : file.evaluation.held) in_evaluation[held.name] = &held;
  for (const HeldInput& written : file.training.held) {
    // Each graph numbers its unnamed constants by itself.
    if (!written.is_written || written.name.find("lifted_tensor") != std::string::npos) continue;
    const auto same = in_evaluation.find(written.name);
    if (same == in_evaluation.end()) continue;
    same->second->tensor = written.tensor;
    check_fits(*same->second, file.evaluation.graph);
  }
}

ModelFile read_archive(const Archive& archive, const ExportedModelOptions& options, bool with_values) {
  const std::string name = program_name(archive);
  const std::string graph_record = concat("models/", name, ".json");
  ModelFile file{.has_evaluation_graph = archive.names().contains(kEvaluationFolder + graph_record)};
  const Json signature = archive.names().contains(kSignatureRecord) ? archive.json(kSignatureRecord) : Json::array();
  file.training = read_program(archive.json(graph_record), signature, file.problems);
  if (file.has_evaluation_graph)
    file.evaluation = read_program(archive.json(kEvaluationFolder + graph_record), signature, file.problems);

  const auto read_constants = [&](const std::string& folder) {
    return read_tensors(archive, folder + "data/constants/", name + "_constants_config.json",
                        with_values && file.problems.empty(), file.problems);
  };
  const StoredTensors constants = read_constants("");
  const StoredTensors weights = read_tensors(archive, "data/weights/", name + "_weights_config.json",
                                             with_values && file.problems.empty(), file.problems);
  StoredTensors state = weights;
  state.insert(constants.begin(), constants.end());  // Non-persistent buffers are among them.
  supply_tensors(file.training, state, constants, !file.problems.empty());
  file.unused = unused_weights(file.training, weights);
  if (file.has_evaluation_graph) {
    const StoredTensors own = read_constants(kEvaluationFolder);
    supply_tensors(file.evaluation, state, own, !file.problems.empty());
  }
  if (!file.problems.empty()) return file;

  if (with_values) file.digest = graph_digest(file.training);
  if (const auto rows = file.training.check.fixed_rows()) {
    file.cautions.push_back(
        concat("its batch size was exported as fixed, so each rank's share of every batch must have ", *rows,
               " rows. lockstep_export.export makes it dynamic"));
  }
  if (!file.has_evaluation_graph) {
    file.part_in_evaluation = find_part_in_evaluation(file.training, options.batch_norm == BatchNormMode::Frozen);
    file.evaluation = file.training;
    file.evaluation_obstacle = switch_to_evaluation(file.evaluation);
  }
  const bool has_batch_norm = prepare_to_run(file.training, options);
  prepare_to_run(file.evaluation, options);
  share_written_constants(file);
  if (options.recompute && file.training.graph.recomputed.empty()) {
    fail("it has no block to recompute. Make blocks of several layers each, put those in a ModuleList or a ",
         "Sequential, and export it again");
  }
  file.has_synchronized_batch_norm = has_batch_norm && options.batch_norm == BatchNormMode::Synchronized;
  return file;
}

}  // namespace

ModelFile read_model_file(const std::filesystem::path& path, const ExportedModelOptions& options, bool with_values) {
  const InputFile file(path);
  try {
    return read_archive(Archive(file), options, with_values);
  } catch (const Error& error) {
    fail("cannot load the model ", quote(path.string()), ": ", error.what());
  } catch (const std::exception&) {
    constexpr size_t kLongest = 300;
    fail("cannot load the model ", quote(path.string()),
         ": it is damaged: ", printable(message_of().substr(0, kLongest)));
  }
}

}  // namespace lockstep::detail::exported
