#include <lockstep/handlers/schedulers/discriminative.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <regex>

#include <lockstep/torch_internals/tensors.h>

namespace lockstep {
namespace {

using detail::fail;

std::regex compile(const std::string& pattern) {
  std::regex compiled;
  try {
    compiled.assign(pattern);
  } catch (const std::regex_error& error) {
    fail("the layer pattern ", quote(pattern), " is not a regular expression: ", error.what());
  }
  if (compiled.mark_count() != 1) {
    fail("the layer pattern ", quote(pattern), " needs one capture, around the layer's name or number, but has ",
         compiled.mark_count());
  }
  return compiled;
}

/// Empty for a parameter of no layer.
std::string layer_of(const std::string& name, const std::regex& pattern) {
  std::string layer;
  for (std::sregex_iterator match(name.begin(), name.end(), pattern), end; match != end; ++match) {
    if (!layer.empty() && layer != match->str(1)) {
      fail(quote(name), " matches both layer ", quote(layer), " and layer ", quote(match->str(1)),
           ". Anchor the pattern with ^");
    }
    layer = match->str(1);
  }
  return layer;
}

}  // namespace

std::vector<std::vector<at::Tensor>> layer_groups(const DataParallelBase& model, const std::string& pattern) {
  const std::regex compiled = compile(pattern);
  const std::vector<NamedTensor> parameters = model.named_parameters();
  std::vector<std::string> layers;
  std::map<std::string, std::vector<at::Tensor>> members;
  std::map<detail::TensorId, std::string> first_names;
  for (const auto& [name, tensor] : parameters) {
    const std::string layer = layer_of(name, compiled);
    const auto [first, is_new] = first_names.try_emplace(detail::id_of(tensor), name);
    if (is_new) {
      if (!layer.empty() && !members.contains(layer)) layers.push_back(layer);
      members[layer].push_back(tensor);
    } else if (layer_of(first->second, compiled) != layer) {
      fail(quote(first->second), " and ", quote(name), " are one tied parameter, but the pattern ", quote(pattern),
           " puts them in two groups");
    }
  }
  if (layers.empty()) {
    fail("the layer pattern ", quote(pattern), " matches no parameter",
         parameters.empty() ? "" : ". Their names are like " + quote(parameters[parameters.size() / 2].name));
  }

  const auto number_of = [](const std::string& layer) { return detail::parse_integer(layer); };
  if (std::ranges::all_of(layers, [&](const std::string& layer) { return number_of(layer).has_value(); }))
    std::ranges::sort(layers, {}, number_of);
  std::vector<std::vector<at::Tensor>> groups{members[""]};
  for (; !layers.empty(); layers.pop_back()) groups.push_back(members[layers.back()]);
  return groups;
}

double detail::discriminative_divisor(double factor, size_t group) {
  if (!(factor > 0 && std::isfinite(factor))) fail("the discriminative factor must be more than 0, not ", factor);
  return std::pow(factor, static_cast<double>(group));
}

void set_discriminative_rates(Optimizer& optimizer, double factor) {
  for (size_t group = 0; group < optimizer.group_count(); ++group)
    optimizer.set_learning_rate(group, optimizer.learning_rate(0) / detail::discriminative_divisor(factor, group));
}

}  // namespace lockstep
