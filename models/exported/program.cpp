#include <lockstep/models/exported/program.h>

#include <map>

#include <ATen/ScalarOps.h>
#include <c10/core/GradMode.h>

#include <lockstep/models/exported/graph.h>
#include <lockstep/models/exported/interpreter.h>
#include <lockstep/models/exported/operators.h>
#include <lockstep/torch_internals/vmap.h>

namespace lockstep::detail::exported {
namespace {

std::string check_version(const Json& json) {
  const int64_t major = integer_of(json.at("schema_version").at("major"));
  const int64_t minor = integer_of(json.at("schema_version").at("minor"));
  const std::string version =
      concat("PyTorch ", printable(name_of(json.value("torch_version", Json("?")))), ", schema ", major, '.', minor);
  if (major != kSchemaMajor || minor > kSchemaMinor) {
    fail("it is from ", version, ", and this Lockstep reads schemas ", kSchemaMajor, ".0 to ", kSchemaMajor, '.',
         kSchemaMinor, ". Export it with PyTorch 2.11 to 2.16",
         major < kSchemaMajor ? "" : ", or use a newer Lockstep");
  }
  return version;
}

/// An accelerator if any input was on one, since such a model may keep small tensors on the CPU.
c10::DeviceType home_of(const Json& graph) {
  for (const Json& input : list_of(graph.at("inputs"))) {
    if (!input.contains("as_tensor")) continue;
    const Json& meta = graph.at("tensor_values").at(name_of(input.at("as_tensor").at("name")));
    if (const c10::DeviceType type = device_type_of(meta.at("device")); type != c10::kCPU) return type;
  }
  return c10::kCPU;
}

void read_inputs(const Json& json, const Json& signature, Program& program) {
  const Json& module = json.at("graph_module");
  const Json::array_t& specs = list_of(module.at("signature").at("input_specs"));
  if (specs.size() != program.graph.inputs.size()) fail("it is damaged: its signature does not match its inputs");

  std::vector<UserInput> inputs;
  std::vector<bool> is_given;
  for (size_t place = 0; place < specs.size(); ++place) {
    const auto [kind, spec] = choice_of(specs[place]);
    const ValueId id = program.graph.inputs[place];
    using enum HeldInput::Kind;
    if (kind == "parameter") {
      program.held.push_back({name_of(spec.at("parameter_name")), Parameter, place});
    } else if (kind == "buffer") {
      program.held.push_back(
          {name_of(spec.at("buffer_name")), spec.at("persistent").get<bool>() ? Buffer : NonPersistentBuffer, place});
    } else if (kind == "tensor_constant") {
      program.held.push_back({name_of(spec.at("tensor_constant_name")), Constant, place});
    } else if (kind == "user_input" || kind == "constant_input") {
      is_given.push_back(id != kNoValue);
      if (id == kNoValue) continue;
      const Value& value = program.graph.values[id];
      UserInput& input = inputs.emplace_back("", place, value.kind != Value::Kind::Tensor, value.meta);
      if (input.is_integer) input.meta.type = at::kLong;
    } else if (kind != "token" && kind != "custom_obj") {  // The latter is refused as a pickle.
      fail("it has an input of the unknown kind ", quote(kind));
    }
  }

  program.parameters = read_input_structure(module, signature);
  if (program.parameters.leaf_paths().size() != is_given.size())
    fail("it is damaged: its signature does not match the structure of its inputs");
  keep_leaves(program.parameters, is_given);
  for (size_t place = 0; std::string& path : program.parameters.leaf_paths()) inputs[place++].path = std::move(path);
  program.parameters.for_each_leaf([&](Structure& leaf) {
    const UserInput& input = inputs.at(leaf.leaf.value());
    leaf.dimensions = input.is_integer ? 0 : input.meta.sizes.size();
    leaf.is_integral = c10::isIntegralType(input.meta.type, /*includeBool=*/true);
  });
  program.check = InputCheck(std::move(inputs), json);
}

/// The places among the graph's inputs, by whether the model holds one and by its name.
using InputPlaces = std::map<std::pair<bool, std::string>, size_t>;

InputPlaces places_of_inputs(const Program& program) {
  InputPlaces places;
  for (const HeldInput& held : program.held) places.emplace(std::pair(true, held.name), held.place);
  for (size_t place = 0; place < program.graph.inputs.size(); ++place) {
    const ValueId id = program.graph.inputs[place];
    if (id != kNoValue) places.emplace(std::pair(false, program.graph.values[id].name), place);
  }
  return places;
}

/// A functional graph returns what a tensor is to become, and leaves the writing to its caller. The graph itself then
/// gets a copy, since backward may need the old values. Returns the node that makes that, for the graph's start.
Node add_write_back(Graph& graph, const InputPlaces& places, const std::string& kind, const std::string& name,
                    const Operand& source) {
  const bool is_held = kind != "user_input";
  const auto place = places.find({is_held, name});
  if (place == places.end() || graph.inputs[place->second] == kNoValue)
    fail("it is damaged: it writes to ", quote(name), ", which is not an input");
  ValueId* const input = &graph.inputs[place->second];
  const ValueId copy = std::exchange(*input, graph.add_value(graph.values[*input]));

  Node before{.target = "aten.clone.default", .outputs = {copy}};
  bind_operator(before, before.target, {{"self", Operand::of_value(*input)}}, graph);

  Node after{.target = "aten.copy_.default", .origin = "the update of " + name, .outputs = {kNoValue}};
  bind_operator(after, after.target, {{"self", Operand::of_value(*input)}, {"src", source}}, graph);
  if (is_held) {
    after.run = [](const Node& self, Stack& stack, const Call&) {
      const c10::NoGradGuard no_grad;
      self.op->callBoxed(stack);
    };
  }
  graph.nodes.push_back(std::move(after));
  return before;
}

void read_outputs(const Json& module, Program& program, bool is_runnable) {
  const Json::array_t& specs = list_of(module.at("signature").at("output_specs"));
  const std::vector<Operand> all = std::exchange(program.graph.outputs, {});
  if (specs.size() != all.size()) fail("it is damaged: its signature does not match its outputs");
  const InputPlaces places = places_of_inputs(program);
  std::vector<Node> copies;
  for (size_t place = 0; place < specs.size(); ++place) {
    const auto [kind, spec] = choice_of(specs[place]);
    if (kind == "user_output" || kind == "loss_output") {
      program.graph.outputs.push_back(all[place]);
    } else if (kind == "buffer_mutation" || kind == "parameter_mutation" || kind == "user_input_mutation") {
      const std::string what = kind.substr(0, kind.rfind('_'));
      if (is_runnable)
        copies.push_back(add_write_back(program.graph, places, what, name_of(spec.at(what + "_name")), all[place]));
    } else if (kind != "token") {
      fail("it has an output of the kind ", quote(kind), ". Export the forward pass alone");
    }
  }
  program.graph.nodes.insert(program.graph.nodes.begin(), copies.rbegin(), copies.rend());
  program.results = read_output_structure(module);
  if (program.results.leaf_paths().size() != program.graph.outputs.size())
    fail("it is damaged: its signature does not match the structure of its outputs");
}

/// Null unless it is a tensor.
const TensorMeta* meta_of_output(const Graph& graph, size_t place) {
  const ValueId id = graph.outputs[place].value;
  return id != kNoValue && graph.values[id].kind == Value::Kind::Tensor ? &graph.values[id].meta : nullptr;
}

/// The output named "loss", or else the only one that is a single floating-point number and not its weight.
std::optional<size_t> find_loss(const Program& program) {
  const std::vector<std::string> paths = program.results.leaf_paths();
  std::vector<size_t> numbers;
  for (size_t place = 0; place < paths.size(); ++place) {
    const TensorMeta* meta = meta_of_output(program.graph, place);
    if (meta == nullptr || !meta->sizes.empty() || !c10::isFloatingType(meta->type)) continue;
    if (paths[place] == "loss") return place;
    if (paths[place] != kLossWeightName) numbers.push_back(place);
  }
  return numbers.size() == 1 ? std::optional(numbers[0]) : std::nullopt;
}

Stack graph_inputs(const Program& program, std::vector<at::Tensor> inputs) {
  Stack stack(program.graph.inputs.size());
  for (const HeldInput& held : program.held) {
    // Written through an alias, a buffer takes on no history, which would tie each step's graph to the last one's.
    stack[held.place] = held.is_written && held.kind != HeldInput::Kind::Parameter ? held.tensor.detach() : held.tensor;
  }
  for (size_t next = 0; const UserInput& input : program.check.inputs()) {
    at::Tensor& given = inputs[next++];
    stack[input.place] = input.is_integer ? c10::IValue(given.item<int64_t>()) : std::move(given);
  }
  return stack;
}

}  // namespace

Program read_program(const Json& json, const Json& signature, std::vector<std::string>& problems) {
  Program program{.written_by = check_version(json)};
  const Json& module = json.at("graph_module");
  program.exported_on = home_of(module.at("graph"));
  program.graph = read_graph(module.at("graph"), program.exported_on, problems);
  read_inputs(json, signature, program);
  read_outputs(module, program, problems.empty());
  program.loss = find_loss(program);
  return program;
}

std::vector<std::pair<std::string, TensorMeta>> tensor_outputs(const Program& program) {
  std::vector<std::pair<std::string, TensorMeta>> found;
  for (size_t place = 0; const std::string& path : program.results.leaf_paths()) {
    if (const TensorMeta* meta = meta_of_output(program.graph, place++)) found.emplace_back(path, *meta);
  }
  return found;
}

std::vector<at::Tensor> run_program(const Program& program, std::vector<at::Tensor> inputs, c10::Device device,
                                    const BatchNormFunction& batch_norm, std::shared_ptr<const void> owner,
                                    std::shared_ptr<LossCounts> counts, bool only_loss) {
  const Graph& graph = only_loss && program.loss_graph ? *program.loss_graph : program.graph;
  const Call call{device, program.check.check(inputs), batch_norm, std::move(owner), std::move(counts)};
  const VmapScope vmap;
  std::vector<at::Tensor> outputs;
  for (c10::IValue& output : run_graph(graph, graph_inputs(program, std::move(inputs)), call)) {
    if (output.isScalar()) output = c10::scalar_to_tensor(output.toScalar());
    outputs.push_back(output.isTensor() ? std::move(output).toTensor() : at::Tensor());
  }
  return outputs;
}

std::vector<at::Tensor> count_for_loss(const Program& program, std::vector<at::Tensor> inputs, c10::Device device) {
  const c10::NoGradGuard no_grad;
  const BatchNormFunction per_rank;
  const Call call{device, program.check.check(inputs), per_rank, nullptr, std::make_shared<LossCounts>()};
  if (program.loss_rule.counting_writes_to_inputs) {
    for (at::Tensor& input : inputs) input = input.clone();
  }
  run_graph(program.loss_rule.counting, graph_inputs(program, std::move(inputs)), call);
  return std::move(call.counts->noted);
}

}  // namespace lockstep::detail::exported
