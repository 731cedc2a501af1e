#include <lockstep/models/exported/structure.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include <lockstep/core/error.h>
#include <lockstep/formats/json.h>
#include <lockstep/models/exported/archive.h>

namespace lockstep::detail::exported {
namespace {

/// As a Batch knows them. The latter two may also name a decoder's input.
constexpr std::array<std::string_view, 4> kNamesOfTargets{"labels", "label", "targets", "target"};

const Json& signature_of(const Json& module) {
  return module.at("module_call_graph").at(0).at("signature");
}

Json parse_spec(const Json& text) {
  return parse_json(text.get_ref<const std::string&>(), kMaxJsonDepth).at(1);
}

/// Each kind of container keeps its keys in its context, in a way of its own. Without keys, the result is empty.
std::vector<std::string> keys_of(const Json& spec, const Json& module) {
  Json keys = spec.at("context");
  if (spec.at("type") == "collections.namedtuple") {
    keys = module.at("treespec_namedtuple_fields").at(name_of(keys)).at("field_names");
  } else if (keys.is_object()) {
    keys = keys.value("dict_context", Json());
  } else if (keys.is_string() && Json::accept(keys.get_ref<const std::string&>())) {
    keys = parse_json(keys.get_ref<const std::string&>(), kMaxJsonDepth);
  }
  if (keys.is_array() && !keys.empty() && keys.front().is_array()) keys = Json(keys.front());  // A dataclass.

  std::vector<std::string> names;
  if (!keys.is_array() || keys.size() != spec.at("children_spec").size()) return names;
  for (const Json& key : keys) names.push_back(key.is_string() ? name_of(key) : json_text(key));
  if (std::set(names.begin(), names.end()).size() != names.size()) names.clear();
  return names;
}

Structure read_spec(const Json& spec, const Json& module, size_t& leaves) {
  if (spec.at("type").is_null()) return {.leaf = leaves++};
  Structure structure;
  for (const Json& child : list_of(spec.at("children_spec")))
    structure.children.push_back(read_spec(child, module, leaves));
  const std::vector<std::string> keys = keys_of(spec, module);
  for (size_t place = 0; place < keys.size(); ++place) structure.children[place].name = keys[place];
  if (const std::string type = name_of(spec.at("type")); !type.ends_with("dict") && !type.ends_with("Dict")) {
    for (size_t place = 0; Structure& child : structure.children) child.position = place++;
  }
  return structure;
}

void assign_paths(Structure& structure) {
  for (size_t place = 0; Structure& child : structure.children) {
    child.path =
        concat(structure.path, structure.path.empty() ? "" : ".", child.name.empty() ? concat(place) : child.name);
    check_name_length(child.path);
    assign_paths(child);
    ++place;
  }
}

/// Returns whether any leaf is left.
bool prune(Structure& structure, const std::vector<bool>& is_kept, size_t& leaves) {
  if (structure.leaf && !is_kept.at(*structure.leaf)) return false;
  if (structure.leaf) structure.leaf = leaves++;
  std::vector<Structure> kept;
  for (Structure& child : structure.children) {
    if (prune(child, is_kept, leaves)) kept.push_back(std::move(child));
  }
  structure.children = std::move(kept);
  return structure.leaf || !structure.children.empty();
}

void assign(const Structure& wanted, const TensorTree& given, std::vector<at::Tensor>& leaves);

/// Whether tensors that are meant for the two inputs cannot change places unnoticed, if they come in this order.
bool is_order_certain(const Structure& first, const Structure& second) {
  if (first.position < second.position || first.leaf.has_value() != second.leaf.has_value()) return true;
  if (first.dimensions != second.dimensions || first.is_integral != second.is_integral) return true;
  return first.position == second.position && std::ranges::count(kNamesOfTargets, second.name) > 0;
}

void check_order(std::span<const Structure* const> filled) {
  for (size_t second = 0; second < filled.size(); ++second) {
    for (const Structure* first : filled.first(second)) {
      if (is_order_certain(*first, *filled[second])) continue;
      fail("tensors without names could fill ", quote(first->path), " and ", quote(filled[second]->path),
           " either way round, since those were exported by name. Give the tensors their names, or export the model ",
           "with lockstep_export.export and an example in the order of its forward");
    }
  }
}

void assign_children(const Structure& wanted, const TensorTree& given, std::vector<at::Tensor>& leaves) {
  std::vector<const Structure*> unnamed;
  for (const Structure& child : wanted.children) {
    if (!given.contains(child.name)) unnamed.push_back(&child);
  }
  auto next = unnamed.begin();
  for (size_t place = 0; place < given.size(); ++place) {
    if (given[place].empty()) continue;
    const std::string name = given.name(place);
    if (name.empty()) {
      if (next == unnamed.end()) fail("it was given too many");
      assign(**next++, given[place], leaves);
    } else {
      const auto child = std::ranges::find(wanted.children, name, &Structure::name);
      if (child == wanted.children.end()) fail("it was given ", quote(name));
      assign(*child, given[place], leaves);
    }
  }
  if (next == unnamed.end()) check_order(unnamed);
}

void assign(const Structure& wanted, const TensorTree& given, std::vector<at::Tensor>& leaves) {
  const bool is_lone = given.size() == 1 && !given.is_tensor();
  if (is_lone && given.name(0).empty()) return assign(wanted, given[0], leaves);
  if (wanted.leaf) {
    if (!given.is_tensor()) fail("it was given a collection for ", quote(wanted.path));
    leaves[*wanted.leaf] = given.tensor();
  } else if (wanted.children.size() == 1 && !wanted.children[0].leaf &&
             !(is_lone && given.name(0) == wanted.children[0].name)) {
    assign(wanted.children[0], given, leaves);
  } else {
    assign_children(wanted, given, leaves);
  }
}

size_t count_leaves(const Structure& structure) {
  size_t count = structure.leaf ? 1 : 0;
  for (const Structure& child : structure.children) count += count_leaves(child);
  return count;
}

}  // namespace

std::vector<std::string> Structure::leaf_paths() const {
  if (leaf) return {path};
  std::vector<std::string> paths;
  for (const Structure& child : children) std::ranges::move(child.leaf_paths(), std::back_inserter(paths));
  return paths;
}

void Structure::for_each_leaf(const std::function<void(Structure&)>& visit) {
  if (leaf) visit(*this);
  for (Structure& child : children) child.for_each_leaf(visit);
}

Structure read_input_structure(const Json& module, const Json& signature) {
  size_t leaves = 0;
  Structure both = read_spec(parse_spec(signature_of(module).at("in_spec")), module, leaves);
  Structure parameters{.children = std::move(both.children.at(0).children)};
  const Json names = signature_of(module).value("forward_arg_names", Json());
  for (size_t place = 0; place < std::min(names.size(), parameters.children.size()); ++place)
    parameters.children[place].name = name_of(names.at(place));
  const Json::array_t& declared = list_of(signature);
  for (Structure& keyword : both.children.at(1).children) {
    const auto found = std::ranges::find(declared, keyword.name, name_of);
    if (found != declared.end()) keyword.position = parameters.children.size() + (found - declared.begin());
  }
  std::ranges::move(both.children.at(1).children, std::back_inserter(parameters.children));
  if (count_leaves(parameters) != leaves) fail("it is damaged: its inputs are not those of a call");
  assign_paths(parameters);
  return parameters;
}

Structure read_output_structure(const Json& module) {
  size_t leaves = 0;
  Structure structure = read_spec(parse_spec(signature_of(module).at("out_spec")), module, leaves);
  assign_paths(structure);
  return structure;
}

void keep_leaves(Structure& structure, const std::vector<bool>& is_kept) {
  size_t leaves = 0;
  prune(structure, is_kept, leaves);
}

std::vector<at::Tensor> flatten(const Structure& structure, const TensorTree& arguments) try {
  std::vector<at::Tensor> leaves(count_leaves(structure));
  assign(structure, arguments, leaves);
  const auto missing = std::ranges::find_if_not(leaves, &at::Tensor::defined);
  if (missing != leaves.end()) fail(quote(structure.leaf_paths()[missing - leaves.begin()]), " is missing");
  return leaves;
} catch (const Error& error) {
  fail("it takes the tensors [", printable(join(structure.leaf_paths())), "], but ", error.what(),
       ". A graph has just the inputs that it was exported with");
}

TensorTree with_targets(const Structure& structure, TensorTree arguments, const at::Tensor& targets) {
  const Structure* level = &structure;
  while (level->children.size() == 1 && !level->children[0].leaf) level = level->children.data();
  const std::vector<Structure>& inputs = level->children;
  const bool lacks_one = count_leaves(structure) == arguments.leaves().size() + 1;
  for (const std::string_view name : kNamesOfTargets) {
    const auto input = std::ranges::find(inputs, name, &Structure::name);
    if (input == inputs.end() || !input->leaf || arguments.contains(name)) continue;
    // Of a source, a target and something after them, it is not the target that is the labels.
    if (name.starts_with("target") && (!lacks_one || (inputs.size() > 2 && input + 1 != inputs.end()))) continue;
    arguments.add(input->name, targets);
    return arguments;
  }
  if (lacks_one) arguments.add("", targets);
  return arguments;
}

TensorTree unflatten(const Structure& structure, std::span<const at::Tensor> leaves) {
  if (structure.leaf) return leaves[*structure.leaf];
  TensorTree tree;
  for (const Structure& child : structure.children) tree.add(child.name, unflatten(child, leaves));
  return tree;
}

}  // namespace lockstep::detail::exported
