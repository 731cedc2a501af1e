#include <lockstep/models/exported/input_check.h>

#include <algorithm>
#include <set>

#include <ATen/autocast_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include <lockstep/core/error.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/torch_internals/host_copy.h>

namespace lockstep::detail::exported {
namespace {

/// Export assumes of each dynamic size that it is at least this, and notes that as its range.
constexpr int64_t kLeastTraced = 2;

std::string variable_for(const UserInput& input, size_t dimension) {
  return input.is_integer ? input.path : concat(input.path, ".size()[", dimension, ']');
}

void conform(at::Tensor& tensor, const UserInput& input) {
  const c10::ScalarType given = tensor.scalar_type();
  const c10::ScalarType wanted = input.meta.type;
  const bool is_cast = c10::isFloatingType(given) && c10::isFloatingType(wanted) &&
                       at::autocast::is_autocast_enabled(tensor.device().type());
  const bool widens = c10::isIntegralType(given, true) && c10::isIntegralType(wanted, false) && wanted != at::kByte &&
                      c10::isSignedType(wanted) && c10::elementSize(given) < c10::elementSize(wanted);
  if (!(given == wanted || is_cast || widens) ||
      std::cmp_not_equal(tensor.dim(), input.is_integer ? 0 : input.meta.sizes.size())) {
    fail("its input ", quote(input.path), " is ", input.is_integer ? "an integer" : describe_meta(input.meta),
         ", but it was given ", describe(tensor));
  }
  if (!input.is_integer && !widens) return;
  const at::Tensor on_host = host_copy_of(tensor);
  if (input.is_integer) {
    tensor = (on_host.defined() ? on_host : tensor.cpu()).to(wanted);
  } else if (on_host.defined() && !tensor.is_cpu()) {
    tensor = keeping_host_copy(tensor.to(wanted), on_host.to(wanted));
  } else {
    tensor = tensor.to(wanted);
  }
}

/// Export derives one input's size from another's only as `a * size + b`.
std::optional<int64_t> solve(const Size& size, const std::string& symbol, int64_t actual) {
  const std::optional<int64_t> at_zero = size.evaluate({{symbol, 0}});
  const std::optional<int64_t> at_one = size.evaluate({{symbol, 1}});
  if (!at_zero || !at_one || at_zero == at_one) return std::nullopt;
  return (actual - *at_zero) / (*at_one - *at_zero);
}

bool holds(const Expression& condition, const Sizes& sizes) try {
  return condition.evaluate(sizes).value_or(true).toBool();
} catch (const Error&) {
  return false;
}

bool has_dynamic_size(const UserInput& input) {
  return !std::ranges::all_of(input.meta.sizes, &Size::is_fixed);
}

/// The path of the input at each place among the leaves of all arguments, those that were fixed at export included.
std::map<std::string, std::string> paths_by_position(const std::vector<UserInput>& inputs, const Json& program) {
  const Json::array_t& specs = list_of(program.at("graph_module").at("signature").at("input_specs"));
  const auto is_argument = [](const Json& spec) {
    return spec.contains("user_input") || spec.contains("constant_input");
  };
  const auto first = static_cast<size_t>(std::ranges::find_if(specs, is_argument) - specs.begin());
  std::map<std::string, std::string> paths;
  for (const UserInput& input : inputs) paths[concat("flat_args.", input.place - first)] = input.path;
  return paths;
}

/// What a guard's variable may be called here. A strict export counts the inputs, and any other goes through `*args`
/// and `**kwargs`, whose elements are "args_0" and their keywords.
std::vector<std::string> own_names_for(const std::string& name, const std::map<std::string, std::string>& by_position) {
  const size_t dot = name.find('.');
  if (dot == std::string::npos) return {name};
  const size_t rest = std::min(name.find('.', dot + 1), name.size());
  if (const auto path = by_position.find(name.substr(0, rest)); path != by_position.end())
    return {name, path->second + name.substr(rest)};
  return {name, std::string(name).replace(dot, 1, "_"), name.substr(dot + 1)};
}

}  // namespace

InputCheck::InputCheck(std::vector<UserInput> inputs, const Json& program) : inputs_(std::move(inputs)) {
  for (const auto& [symbol, range] : program.at("range_constraints").get_ref<const Json::object_t&>()) {
    const int64_t least = range.at("min_val").is_null() ? 0 : integer_of(range.at("min_val"));
    ranges_[symbol] = {least > kLeastTraced ? least : 0,
                       range.at("max_val").is_null() ? INT64_MAX : integer_of(range.at("max_val"))};
  }

  std::set<std::string> known;
  for (const UserInput& input : inputs_) {
    for (size_t dimension = 0; dimension < input.meta.sizes.size(); ++dimension)
      known.insert(variable_for(input, dimension));
  }
  const std::map<std::string, std::string> by_position = paths_by_position(inputs_, program);
  const auto resolve = [&](const std::string& name) {
    const std::vector<std::string> names = own_names_for(name, by_position);
    const auto own = std::ranges::find_if(names, [&](const std::string& each) { return known.contains(each); });
    if (own != names.end() && *own != name) synonyms_[name] = *own;
    return own != names.end();
  };
  for (const Json& guard : program.value("guards_code", Json::array())) {
    const auto text = guard.get<std::string>();
    std::optional<Expression> condition = Expression::parse(text);
    if (condition && std::ranges::all_of(condition->variables(), resolve)) {
      guards_.push_back({text, *std::move(condition)});
    } else if (std::ranges::any_of(inputs_, has_dynamic_size)) {
      constexpr size_t kLongest = 300;
      fail("its graph holds only if ", printable(text.substr(0, kLongest)),
           ", which Lockstep cannot check. Remove the model's branch on that, or export those sizes as fixed");
    }
  }
}

const UserInput* InputCheck::first_with_rows() const {
  const auto found =
      std::ranges::find_if(inputs_, [](const UserInput& it) { return !it.is_integer && !it.meta.sizes.empty(); });
  return found == inputs_.end() ? nullptr : &*found;
}

bool InputCheck::has_rows(const UserInput& input) const {
  return !input.is_integer && !input.meta.sizes.empty() &&
         input.meta.sizes[0].example == first_with_rows()->meta.sizes[0].example &&
         input.meta.sizes[0].is_fixed == first_with_rows()->meta.sizes[0].is_fixed;
}

std::optional<int64_t> InputCheck::fixed_rows() const {
  const UserInput* first = first_with_rows();
  return first != nullptr && first->meta.sizes[0].is_fixed ? first->meta.sizes[0].example : std::nullopt;
}

void InputCheck::check_extent(const Extent& extent, Sizes& sizes) const {
  const Size& size = extent.input.meta.sizes[extent.dimension];
  const auto refuse = [&](const auto&... wanted) {
    const bool is_batch = extent.dimension == 0 && has_rows(extent.input);
    fail(is_batch ? "the batch size" : concat("dimension ", extent.dimension), " of its input ",
         quote(extent.input.path), " is ", extent.actual, ", but ", wanted...);
  };
  if (size.is_fixed && size.example != extent.actual) {
    refuse("was exported as fixed at ", *size.example,
           ". Export it as dynamic, with lockstep_export.export or torch.export's dynamic_shapes");
  }
  if (!size.expression) return;

  const std::vector<std::string> symbols = size.expression->variables();
  if (symbols.size() == 1 && !sizes.contains(symbols[0])) {
    if (const auto value = solve(size, symbols[0], extent.actual)) {
      const Range range = ranges_.contains(symbols[0]) ? ranges_.at(symbols[0]) : Range();
      if (*value < range.least || *value > range.most) {
        const bool is_low = *value < range.least;
        refuse("was exported for at ", is_low ? "least " : "most ",
               size.evaluate({{symbols[0], is_low ? range.least : range.most}}).value(),
               ". Export it with a wider range");
      }
      sizes[symbols[0]] = *value;
    }
  }
  if (const int64_t expected = size.evaluate(sizes).value_or(extent.actual); expected != extent.actual)
    refuse("was exported as tied to other sizes, by which it should be ", expected);
}

Sizes InputCheck::check_extents(const std::vector<Extent>& extents) const {
  Sizes sizes;
  int64_t least = kLeastTraced;
  for (const Extent& extent : extents) {
    check_extent(extent, sizes);
    sizes[variable_for(extent.input, extent.dimension)] = extent.actual;
    if (!extent.input.meta.sizes[extent.dimension].is_fixed) least = std::min(least, extent.actual);
  }
  for (const auto& [name, own] : synonyms_) {
    if (sizes.contains(own)) sizes.emplace(name, sizes.at(own));
  }
  const auto is_one = [&](const std::string& name) { return sizes.contains(name) && sizes.at(name) == 1; };
  for (const Guard& guard : guards_) {
    // A share of one row or none is part of a larger batch, and takes that one's path.
    const bool is_excused =
        least == 1 && guard.condition.outermost() == "ne" && std::ranges::any_of(guard.condition.variables(), is_one);
    if (least == 0 || is_excused || holds(guard.condition, sizes)) continue;
    std::vector<std::string> values;
    for (const std::string& name : guard.condition.variables()) values.push_back(concat(name, " is ", sizes[name]));
    fail("its graph holds only if ", printable(guard.text), ", and here ",
         printable(join(std::set(values.begin(), values.end()))),
         ". Choose sizes that meet this, or remove the model's branch on them and export it again");
  }
  return sizes;
}

Sizes InputCheck::check(std::span<at::Tensor> tensors) const {
  std::vector<Extent> extents;
  for (size_t place = 0; place < inputs_.size(); ++place) {
    const UserInput& input = inputs_[place];
    conform(tensors[place], input);
    for (size_t dimension = 0; dimension < input.meta.sizes.size(); ++dimension) {
      const at::Tensor& tensor = tensors[place];
      extents.push_back({input, dimension, input.is_integer ? tensor.item<int64_t>() : tensor.sizes()[dimension]});
    }
  }
  return check_extents(extents);
}

Sizes InputCheck::check_rows(int64_t rows) const {
  const UserInput* first = first_with_rows();
  return first == nullptr ? Sizes() : check_extents({{*first, 0, rows}});
}

std::vector<at::Tensor> InputCheck::zeros(int64_t rows, at::Device device) const {
  std::vector<at::Tensor> tensors;
  for (const UserInput& input : inputs_) {
    std::vector<int64_t> shape;
    shape.reserve(input.meta.sizes.size());
    for (const Size& size : input.meta.sizes) shape.push_back(size.example.value_or(0));
    if (has_rows(input)) shape[0] = rows;
    tensors.push_back(input.is_integer ? at::scalar_tensor(shape.at(0), at::kLong)
                                       : at::zeros(shape, at::device(device).dtype(input.meta.type)));
  }
  return tensors;
}

}  // namespace lockstep::detail::exported
