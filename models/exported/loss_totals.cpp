// Follows the batch's rows through a graph, to the sums and means in which they end, and those to the loss.

#include <lockstep/models/exported/loss_totals.h>

#include <algorithm>
#include <map>
#include <set>

#include <ATen/core/Reduction.h>

#include <lockstep/core/error.h>
#include <lockstep/models/exported/aliases.h>
#include <lockstep/models/exported/row_sizes.h>

namespace lockstep::detail::exported {
namespace {

constexpr const char* kMixesRows = "lets a row depend on the other rows";
constexpr const char* kIsNoSum = "combines the rows in another way than a sum or a mean";
constexpr const char* kIsNotLinear = "is not linear in the sums and means over the rows";
constexpr const char* kHidesCounts = "is a sum, and a graph of a fixed batch size does not show what it is divided by";

/// Such as "add" for `aten::add_`. Empty for what is not ATen's.
std::string_view aten_name(const Node& node) {
  constexpr std::string_view kLibrary = "aten::";
  if (!node.op || !node.op->schema().name().starts_with(kLibrary)) return "";
  const std::string_view name = std::string_view(node.op->schema().name()).substr(kLibrary.size());
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

bool is_among(const Node& node, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, aten_name(node)) > 0;
}

/// Whether its result has the values of its first input.
bool only_rearranges(const Node& node) {
  return is_among(node, {"view",    "view_as",   "_unsafe_view", "reshape",    "reshape_as", "flatten",   "unflatten",
                         "squeeze", "unsqueeze", "expand",       "expand_as",  "permute",    "transpose", "t",
                         "to",      "_to_copy",  "type_as",      "contiguous", "clone",      "detach",    "alias"});
}

bool is_product(const Node& node) {
  return is_among(node, {"mul", "multiply", "dot", "mv", "mm", "matmul"});
}

bool is_quotient(const Node& node) {
  const Operand* rounding = node.argument("rounding_mode");
  return is_among(node, {"div", "divide", "true_divide"}) && (rounding == nullptr || rounding->is_none());
}

bool reduces_by(const Node& node, int64_t reduction) {
  const Operand* given = node.argument("reduction");
  return !aten_name(node).empty() && given != nullptr && given->constant.isInt() &&
         given->constant.toInt() == reduction;
}

/// The sorts that group the rows for a grouped product. A mixture of experts does that, and puts them back afterwards.
std::set<const Node*> sorts_into_groups(const Graph& graph) {
  std::map<ValueId, const Node*> makers;
  std::set<const Node*> sorts;
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) makers[id] = &node;
    }
    const Node* maker = aten_name(node) == "_grouped_mm" ? makers[node.inputs.at(2).value] : nullptr;
    while (maker != nullptr && is_among(*maker, {"cumsum", "histc", "to"})) maker = makers[maker->inputs[0].value];
    if (maker != nullptr && aten_name(*maker) == "sort") sorts.insert(maker);
  }
  return sorts;
}

/// How a value depends on the batch's rows.
struct RowRole {
  enum class Kind : uint8_t {
    Common,  ///< Only through early totals, if at all.
    Rows,    ///< It has a part for each row.
    Linear,  ///< It is linear in totals that are not early.
    Other,
  };

  Kind kind = Kind::Common;
  bool is_early = true;
  bool has_data = false;  ///< Whether it depends on the inputs' values.
  bool has_gradient = false;
  std::set<size_t> totals = {};

  // Why it is Other.
  const Node* culprit = nullptr;
  const char* reason = nullptr;

  static RowRole other(const Node& node, const char* why) {
    return {.kind = Kind::Other, .is_early = false, .culprit = &node, .reason = why};
  }

  void take_in(const RowRole& more, const Node& node) {
    if (kind == Kind::Other) return;
    if (more.kind == Kind::Other || (kind != Kind::Common && more.kind != Kind::Common && kind != more.kind)) {
      *this = more.kind == Kind::Other ? more : other(node, kMixesRows);
      return;
    }
    kind = std::max(kind, more.kind);
    is_early = is_early && more.is_early;
    has_data = has_data || more.has_data;
    has_gradient = has_gradient || more.has_gradient;
    totals.insert(more.totals.begin(), more.totals.end());
  }
};

/// The roles of one graph's values.
class RowFlow {
 public:
  using enum RowRole::Kind;

  RowFlow(const Graph& graph, const RowSizes& sizes, std::vector<RowTotal>& totals)
      : graph_(graph),
        sizes_(sizes),
        totals_(totals),
        aliases_(graph),
        groupings_(sorts_into_groups(graph)),
        roles_(graph.values.size()),
        makers_(graph.values.size()) {}

  void set_input(size_t place, RowRole role) {
    if (const ValueId id = graph_.inputs.at(place); id != kNoValue) roles_[id] = std::move(role);
  }

  [[nodiscard]] bool is_written(size_t input) const {
    return graph_.inputs.at(input) != kNoValue && aliases_.last_write(graph_.inputs[input]);
  }

  void follow() {
    for (const Node& node : graph_.nodes) {
      if (node.target.ends_with("_vmap_increment_nesting")) ++vmap_depth_;
      is_plain_block(node) ? follow_block(node) : follow_node(node);
      if (node.target.ends_with("_vmap_decrement_nesting")) --vmap_depth_;
    }
  }

  /// With what has been written to its memory so far.
  [[nodiscard]] RowRole role_of(ValueId id) const {
    if (id == kNoValue) return {};
    RowRole role = roles_[id];
    const auto write = writes_.find(aliases_.root_of(id));
    if (write == writes_.end()) return role;
    role.take_in(write->second.role, *write->second.node);
    if (role.kind == Rows && vmap_depth_ == 0 && sizes_.dimension_in(meta_of(id), true) == RowSizes::kNoRows)
      return RowRole::other(*write->second.node, kMixesRows);
    return role;
  }

 private:
  struct Write {
    RowRole role;
    const Node* node = nullptr;
  };

  [[nodiscard]] const TensorMeta& meta_of(ValueId id) const { return graph_.values.at(id).meta; }

  void note_write(const Operand& target, const RowRole& role, const Node& node) {
    target.for_each_value([&](ValueId id) {
      Write& write = writes_[aliases_.root_of(id)];
      write.role.take_in(role, node);
      write.node = &node;
    });
  }

  void follow_block(const Node& node) {
    const Graph& body = node.subgraphs[0];
    const size_t first = node.inputs.size() - body.inputs.size();
    RowFlow inner(body, sizes_, totals_);
    for (size_t place = 0; place < body.inputs.size(); ++place)
      inner.set_input(place, role_of(node.inputs[first + place].value));
    inner.vmap_depth_ = vmap_depth_;
    inner.follow();
    for (size_t place = 0; place < body.inputs.size(); ++place) {
      if (inner.is_written(place)) note_write(node.inputs[first + place], inner.role_of(body.inputs[place]), node);
    }
    const bool is_no_grad = node.target.ends_with("set_grad_enabled") && first > 0 && node.inputs[0].is(false);
    for (size_t place = 0; place < std::min(node.outputs.size(), body.outputs.size()); ++place) {
      if (node.outputs[place] == kNoValue) continue;
      RowRole& role = roles_[node.outputs[place]] = inner.role_of(body.outputs[place].value);
      role.has_gradient = role.has_gradient && !is_no_grad;
    }
  }

  void follow_node(const Node& node) {
    const bool is_repeatable = node.op ? !aten_name(node).empty() && !node.op->hasTag(at::Tag::nondeterministic_seeded)
                                       : node.subgraphs.empty();
    RowRole taken{.is_early = is_repeatable && vmap_depth_ == 0};
    bool takes_rows = false;
    for (size_t place = 0; place < node.inputs.size(); ++place) {
      node.inputs[place].for_each_value([&](ValueId id) {
        takes_rows = takes_rows || roles_[id].kind == Rows;
        taken.take_in(input_role(node, place, id), node);
      });
    }
    for (size_t place = 0; place < node.outputs.size(); ++place) {
      const ValueId id = node.outputs[place];
      if (id == kNoValue) continue;
      // Within vmap, a tensor's sizes leave out its rows.
      const bool stays = vmap_depth_ > 0 || taken.kind == Other;
      roles_[id] = stays ? taken : result_role(node, id, taken, takes_rows);
      if (c10::isIntegralType(meta_of(id).type, true) || aten_name(node) == "detach") roles_[id].has_gradient = false;
      makers_[id] = &node;
      note_selection(node, id);
    }
    for (size_t place = 0; place < node.inputs.size(); ++place) {
      if (!writes_to(node, place)) continue;
      const bool has_result = node.outputs.size() == 1 && node.outputs[0] != kNoValue;
      note_write(node.inputs[place], has_result ? roles_[node.outputs[0]] : taken, node);
    }
  }

  RowRole input_role(const Node& node, size_t place, ValueId id) {
    if (aten_name(node) == "_grouped_mm" && place == 2) return {.is_early = false};  // Only where each group ends.
    RowRole role = role_of(id);
    if (reads_only_shape(node, place)) return {.is_early = role.is_early || sizes_.are_known(meta_of(id))};
    if (graph_.values[id].kind == Value::Kind::Tensor || role.kind != Rows || !node.op) return role;

    // A number of rows may be another tensor's size, or what a sum is divided by.
    if (node.inputs[place].kind == Operand::Kind::ValueAsTensor && role.is_early)
      return with_total({.node = &node, .is_early = true, .size_input = place}, {});
    const bool is_size = node.op->schema().arguments()[place].type()->str().find("int") != std::string::npos;
    return is_size || aten_name(node) == "arange" ? role : RowRole::other(node, kIsNotLinear);
  }

  RowRole result_role(const Node& node, ValueId id, RowRole role, bool takes_rows) {
    const Value& value = graph_.values[id];
    const bool is_tensor = value.kind == Value::Kind::Tensor;
    const int64_t dimension = sizes_.dimension_in(value.meta, is_tensor && takes_rows);
    if (!is_tensor) {
      if (!role.totals.empty() || (role.kind == Rows && (value.kind != Value::Kind::Int || role.has_data)))
        return RowRole::other(node, kIsNotLinear);
      const bool counts_rows = dimension != RowSizes::kNoRows && (takes_rows || reads_only_shape(node, 0));
      role.kind = counts_rows ? Rows : Common;
      return counts_rows && dimension == RowSizes::kTangled ? RowRole::other(node, kMixesRows) : role;
    }
    if (dimension != RowSizes::kNoRows) {
      // A count may scale the rows, but not choose among them.
      const bool mixes = dimension == RowSizes::kTangled || role.kind == Linear || works_along_rows(node) ||
                         (!role.totals.empty() && !c10::isFloatingType(value.meta.type));
      role.kind = Rows;
      return mixes ? RowRole::other(node, kMixesRows) : role;
    }
    if (role.kind == Rows && !role.has_data && is_among(node, {"select", "slice"})) role.kind = Common;
    if (role.kind == Rows) return id == node.outputs[0] ? total_role(node, role) : RowRole::other(node, kIsNoSum);
    return role.kind == Linear && !is_linear(node) ? masked_mean_role(node, role) : role;
  }

  /// As a softmax or a cumulative sum does over the first dimension.
  [[nodiscard]] bool works_along_rows(const Node& node) const {
    if (groupings_.contains(&node)) return false;
    if (is_among(node, {"randperm", "_unique", "_unique2", "unique_consecutive"})) return true;
    const ValueId first = node.inputs.empty() ? kNoValue : node.inputs[0].value;
    if (first == kNoValue || roles_[first].kind != Rows || only_rearranges(node) ||
        is_among(node, {"slice", "narrow", "chunk", "split", "split_with_sizes", "repeat_interleave", "index_select",
                        "index_add", "index_copy", "gather", "scatter", "scatter_add", "slice_scatter"})) {
      return false;
    }
    std::vector<int64_t> along;
    if (aten_name(node) == "scaled_dot_product_attention") along = {-2};
    if (const Operand* order = node.argument("batch_first"); order != nullptr && !sizes_.is_batch_fixed())
      along = {order->is(true) ? 1 : 0};
    for (const Operand* given : {node.argument("dim"), node.argument("dims")}) {
      if (given != nullptr && given->constant.isInt()) along = {given->constant.toInt()};
      if (given != nullptr && given->constant.isIntList()) along = given->constant.toIntVector();
    }
    return std::ranges::any_of(along, [&](int64_t each) {
      return (each < 0 ? each + std::ssize(meta_of(first).sizes) : each) == sizes_.dimension_in(meta_of(first), true);
    });
  }

  RowRole with_total(RowTotal total, RowRole role) {
    role.kind = total.is_early ? Common : Linear;
    role.is_early = false;
    role.totals.insert(totals_.size());
    totals_.push_back(std::move(total));
    return role;
  }

  /// For a node whose result has lost the rows.
  RowRole total_role(const Node& node, const RowRole& role) {
    RowTotal total{.node = &node, .is_early = role.is_early};
    for (const Size& size : meta_of(node.outputs[0]).sizes) {
      total.is_early =
          total.is_early && size.is_fixed && size.example >= 0 && size.example <= INT32_MAX / total.elements;
      if (total.is_early) total.elements *= std::max<int64_t>(size.example.value(), 1);
    }
    if (aten_name(node) == "mean" || reduces_by(node, at::Reduction::Mean)) {
      const Operand* target = node.argument("target");
      // Targets that are no input, as those of a contrastive loss, number the other rows.
      if (node.argument("ignore_index") != nullptr && target != nullptr && role_of(target->value).kind != Rows)
        return RowRole::other(node, kMixesRows);
      total.count = count_of(node);
      return with_total(std::move(total), role);
    }
    const bool is_sum = is_among(node, {"sum", "nansum", "count_nonzero"}) || is_product(node) ||
                        reduces_by(node, at::Reduction::Sum) || (aten_name(node) == "any" && total.is_early);
    if (is_sum && sizes_.is_batch_fixed()) return RowRole::other(node, kHidesCounts);
    return is_sum ? with_total(std::move(total), role) : RowRole::other(node, kIsNoSum);
  }

  /// Notes the mask whose sum is the size of `x[mask]`.
  void note_selection(const Node& node, ValueId result) {
    if (!is_among(node, {"index", "masked_select"})) return;
    std::vector<ValueId> indices;
    node.inputs.at(1).for_each_value([&](ValueId id) { indices.push_back(id); });
    if (indices.size() != 1 || meta_of(indices[0]).type != at::kBool || !sizes_.are_known(meta_of(indices[0]))) return;
    for (const Size& size : meta_of(result).sizes) {
      if (size.expression && !sizes_.is_known(size)) masks_.emplace(size.expression->variables().front(), indices[0]);
    }
  }

  [[nodiscard]] MeanCount count_of(const Node& node) const {
    const auto made_of = [&](MeanCount count) {
      for (const Operand& input : count.inputs) count.is_early = count.is_early && role_of(input.value).is_early;
      return count;
    };
    const Operand* target = node.argument("target");
    const Operand* weight = node.argument("weight");
    const Operand* ignored = node.argument("ignore_index");
    if (target != nullptr && weight != nullptr && ignored != nullptr &&
        !c10::isFloatingType(meta_of(target->value).type))
      return made_of({MeanCount::Kind::Targets, {*target, *weight, *ignored}});

    const TensorMeta& meta = meta_of(node.inputs.at(0).value);
    const int64_t rows = sizes_.dimension_in(meta, true);
    MeanCount count;
    for (int64_t dimension = 0; const Size& size : meta.sizes) {
      if (dimension++ != rows && (size.is_fixed || aten_name(node) == "ctc_loss")) continue;
      count.sizes.push_back(size);
      if (sizes_.is_known(size)) continue;
      const std::vector<std::string> symbols =
          size.expression ? size.expression->variables() : std::vector<std::string>();
      if (symbols.size() != 1 || !masks_.contains(symbols[0]) || !count.inputs.empty())
        return made_of({MeanCount::Kind::AsRun, {node.inputs[0]}});
      count.kind = MeanCount::Kind::Selected;
      count.inputs = {Operand::of_value(masks_.at(symbols[0]))};
    }
    return made_of(std::move(count));
  }

  /// In those of its inputs that are Linear.
  [[nodiscard]] bool is_linear(const Node& node) const {
    const auto varies = [&](size_t input) { return role_of(node.inputs.at(input).value).kind == Linear; };
    if (is_product(node)) return !varies(0) || !varies(1);
    if (is_quotient(node)) return !varies(1);
    return only_rearranges(node) ||
           is_among(node, {"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "select", "slice", "index",
                           "unbind", "copy", "fill", "where", "masked_fill", "nan_to_num"});
  }

  [[nodiscard]] ValueId source_of(ValueId id) const {
    while (id != kNoValue && makers_[id] != nullptr && only_rearranges(*makers_[id])) id = makers_[id]->inputs[0].value;
    return id;
  }

  /// Whether it is 0 if all of `mask` is.
  [[nodiscard]] bool has_factor(ValueId value, ValueId mask) const {
    std::set<ValueId> seen;
    for (std::vector waiting{value}; !waiting.empty();) {
      const ValueId id = source_of(waiting.back());
      waiting.pop_back();
      if (id == kNoValue || !seen.insert(id).second) continue;
      if (id == mask) return true;
      const Node* maker = makers_[id];
      if (maker == nullptr || !(is_product(*maker) || is_quotient(*maker) || is_among(*maker, {"sum", "neg"})))
        continue;
      waiting.push_back(maker->inputs[0].value);
      if (is_product(*maker)) waiting.push_back(maker->inputs[1].value);
    }
    return false;
  }

  /// `(x * mask).sum() / mask.sum()` is one mean, also for a mask that the model draws or computes.
  RowRole masked_mean_role(const Node& node, RowRole role) {
    const ValueId divisor = is_quotient(node) ? source_of(node.inputs[1].value) : kNoValue;
    const Node* sum = divisor == kNoValue ? nullptr : makers_[divisor];
    if (sum == nullptr || aten_name(*sum) != "sum" || !meta_of(divisor).sizes.empty() || role.totals.size() != 2 ||
        role_of(divisor).has_gradient || role_of(sum->inputs[0].value).kind != Rows ||
        !has_factor(node.inputs[0].value, source_of(sum->inputs[0].value))) {
      return RowRole::other(node, kIsNotLinear);
    }
    role.totals.clear();
    const MeanCount count{MeanCount::Kind::Divisor, {Operand::of_value(divisor)}, {}, /*is_early=*/false};
    return with_total({.node = &node, .is_early = false, .count = count}, std::move(role));
  }

  const Graph& graph_;
  const RowSizes& sizes_;
  std::vector<RowTotal>& totals_;
  Aliases aliases_;
  std::set<const Node*> groupings_;
  std::vector<RowRole> roles_;
  std::vector<const Node*> makers_;
  std::map<ValueId, Write> writes_;       ///< By the root of their aliases.
  std::map<std::string, ValueId> masks_;  ///< By the symbol of their sums.
  int64_t vmap_depth_ = 0;
};

}  // namespace

bool is_plain_block(const Node& node) {
  return node.subgraphs.size() == 1 && node.target.find("wrap") != std::string::npos &&
         node.inputs.size() >= node.subgraphs[0].inputs.size();
}

bool reads_only_shape(const Node& node, size_t input) {
  const std::string_view name = aten_name(node);
  if (input == 1) return name.ends_with("_as");
  return input == 0 &&
         (name.ends_with("_like") || name.starts_with("new_") || is_among(node, {"sym_size", "sym_numel"}));
}

LossTotals find_loss_totals(const Program& program) {
  const RowSizes sizes(program.check);
  std::vector<RowTotal> all;
  RowFlow flow(program.graph, sizes, all);
  for (const HeldInput& held : program.held) {
    const bool is_parameter = held.kind == HeldInput::Kind::Parameter;
    flow.set_input(held.place,
                   {.is_early = !is_parameter && !flow.is_written(held.place), .has_gradient = is_parameter});
  }
  // A graph without parameters is a loss by itself. It runs only after the model, whose predictions are its first
  // input.
  const bool is_loss = std::ranges::count(program.held, HeldInput::Kind::Parameter, &HeldInput::kind) == 0;
  bool is_trained = is_loss;
  for (const UserInput& input : program.check.inputs()) {
    const bool has_rows = !input.is_integer && sizes.dimension_in(input.meta, true) != RowSizes::kNoRows;
    flow.set_input(input.place, {.kind = has_rows ? RowFlow::Rows : RowFlow::Common,
                                 .is_early = !is_loss,
                                 .has_data = has_rows,
                                 .has_gradient = is_trained});
    is_trained = false;
  }
  flow.follow();

  const RowRole loss = flow.role_of(program.graph.outputs.at(program.loss.value()).value);
  if (loss.kind == RowFlow::Other) return {.obstacle = concat(loss.culprit->describe(), ' ', loss.reason)};
  LossTotals found;
  for (const size_t total : loss.totals) found.totals.push_back(std::move(all[total]));
  return found;
}

}  // namespace lockstep::detail::exported
