// TorchOptimizer's options and saved state, for each type of torch::optim.

#include <deque>
#include <iomanip>
#include <sstream>
#include <unordered_set>

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <lockstep/core/log.h>
#include <lockstep/distributed/optim/torch_optimizer.h>
#include <lockstep/distributed/step/step.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep {
namespace {

namespace optim = torch::optim;
using detail::fail;

// Each `list_fields` calls `field(name, value)` for what there is to save of a group's options or a parameter's state.

void list_fields(optim::SGDOptions& options, const auto& field) {
  field("lr", options.lr());
  field("momentum", options.momentum());
  field("dampening", options.dampening());
  field("weight_decay", options.weight_decay());
  field("nesterov", options.nesterov());
}

void list_fields(optim::SGDParamState& state, const auto& field) {
  field("momentum_buffer", state.momentum_buffer());
}

template <class Options>
  requires std::same_as<Options, optim::AdamOptions> || std::same_as<Options, optim::AdamWOptions>
void list_fields(Options& options, const auto& field) {
  field("lr", options.lr());
  field("beta1", std::get<0>(options.betas()));
  field("beta2", std::get<1>(options.betas()));
  field("eps", options.eps());
  field("weight_decay", options.weight_decay());
  field("amsgrad", options.amsgrad());
}

template <class State>
  requires std::same_as<State, optim::AdamParamState> || std::same_as<State, optim::AdamWParamState>
void list_fields(State& state, const auto& field) {
  field("step", state.step());
  field("exp_avg", state.exp_avg());
  field("exp_avg_sq", state.exp_avg_sq());
  field("max_exp_avg_sq", state.max_exp_avg_sq());
}

void list_fields(optim::RMSpropOptions& options, const auto& field) {
  field("lr", options.lr());
  field("alpha", options.alpha());
  field("eps", options.eps());
  field("weight_decay", options.weight_decay());
  field("momentum", options.momentum());
  field("centered", options.centered());
}

void list_fields(optim::RMSpropParamState& state, const auto& field) {
  field("step", state.step());
  field("square_avg", state.square_avg());
  field("momentum_buffer", state.momentum_buffer());
  field("grad_avg", state.grad_avg());
}

void list_fields(optim::AdagradOptions& options, const auto& field) {
  field("lr", options.lr());
  field("lr_decay", options.lr_decay());
  field("weight_decay", options.weight_decay());
  field("initial_accumulator_value", options.initial_accumulator_value());
  field("eps", options.eps());
}

void list_fields(optim::AdagradParamState& state, const auto& field) {
  field("step", state.step());
  field("sum", state.sum());
}

void list_fields(optim::LBFGSOptions& options, const auto& field) {
  field("lr", options.lr());
  field("max_iter", options.max_iter());
  field("tolerance_grad", options.tolerance_grad());
  field("tolerance_change", options.tolerance_change());
  field("history_size", options.history_size());
}

void list_fields(optim::LBFGSParamState& state, const auto& field) {
  field("func_evals", state.func_evals());
  field("n_iter", state.n_iter());
  field("t", state.t());
  field("prev_loss", state.prev_loss());
  field("d", state.d());
  field("H_diag", state.H_diag());
  field("prev_flat_grad", state.prev_flat_grad());
  field("old_dirs", state.old_dirs());
  field("old_stps", state.old_stps());
  field("ro", state.ro());
}

/// LBFGS's, which is saved as one tensor.
using History = std::deque<at::Tensor>;

/// `list_fields` for any options. It lists nothing of a kind that it does not know.
void list_any_options(optim::OptimizerOptions& options, const auto& field) {
  const auto visit = [&](auto* typed) {
    if (typed != nullptr) list_fields(*typed, field);
  };
  visit(dynamic_cast<optim::SGDOptions*>(&options));
  visit(dynamic_cast<optim::AdamOptions*>(&options));
  visit(dynamic_cast<optim::AdamWOptions*>(&options));
  visit(dynamic_cast<optim::RMSpropOptions*>(&options));
  visit(dynamic_cast<optim::AdagradOptions*>(&options));
  visit(dynamic_cast<optim::LBFGSOptions*>(&options));
}

void with_option(optim::OptimizerOptions& options, std::string_view name, const auto& action) {
  std::vector<std::string_view> known;
  list_any_options(options, [&](const char* field, auto& value) {
    known.emplace_back(field);
    if (field == name) action(value);
  });
  if (known.empty()) known.emplace_back("lr");
  if (std::ranges::count(known, name) == 0) detail::fail_on_option(name, known);
}

/// Saves and loads one kind of optimizer.
template <class Options, class State>
class Archive {
 public:
  Archive(const DataParallelBase& model, optim::Optimizer& optimizer) : optimizer_(optimizer) {
    std::unordered_map<detail::TensorId, std::string> names;
    for (const auto& [name, tensor] : model.named_parameters()) names.try_emplace(detail::id_of(tensor), name);
    for (size_t group = 0; group < optimizer.param_groups().size(); ++group) {
      for (const at::Tensor& parameter : optimizer.param_groups()[group].params()) {
        static_cast<void>(model.detail_step()->bindings().slot_of(parameter));  // It throws for any other tensor.
        members_.push_back({detail::state_key(names.at(detail::id_of(parameter)), ""), parameter, group});
      }
    }
  }

  [[nodiscard]] StateDict save() const {
    StateDict saved = save_groups();
    for (const Member& member : members_) {
      const auto state = optimizer_.state().find(detail::id_of(member.parameter));
      if (state == optimizer_.state().end()) continue;
      list_fields(static_cast<State&>(*state->second), [&]<class Value>(const char* name, const Value& value) {
        if constexpr (std::same_as<Value, History>) {
          if (!value.empty()) saved.set(member.prefix + name, at::stack(std::vector(value.begin(), value.end())));
        } else if constexpr (std::same_as<Value, at::Tensor>) {
          if (value.defined()) saved.set(member.prefix + name, value);
        } else {
          saved.set(member.prefix + name, value);
        }
      });
    }
    return saved;
  }

  void load(const StateDict& saved) const {
    detail::check_optimizer_state(expect(saved), saved);
    list_options([&]<class Value>(const std::string& name, Value& value) {
      value = static_cast<Value>(saved.get<double>(name));
    });
    optimizer_.state().clear();
    for (const Member& member : members_) {
      auto state = std::make_unique<State>();
      bool found = false;
      list_fields(*state, [&]<class Value>(const char* name, Value& value) {
        if (!saved.contains(member.prefix + name)) return;
        found = true;
        if constexpr (std::same_as<Value, History>) {
          for (const at::Tensor& row : saved.get<at::Tensor>(member.prefix + name).unbind())
            value.push_back(restored(row, member));
        } else if constexpr (std::same_as<Value, at::Tensor>) {
          value = restored(saved.get<at::Tensor>(member.prefix + name), member);
        } else {
          value = saved.get<Value>(member.prefix + name);
        }
      });
      if (found) optimizer_.state()[detail::id_of(member.parameter)] = std::move(state);
    }
  }

 private:
  struct Member {
    std::string prefix;
    at::Tensor parameter;
    size_t group;
  };

  /// LBFGS keeps the state of all its parameters under the first.
  static constexpr bool kIsElementwise = !std::same_as<State, optim::LBFGSParamState>;

  static at::Tensor restored(const at::Tensor& saved, const Member& member) {
    if (kIsElementwise) return at::empty_like(member.parameter.detach()).copy_(saved);
    return saved.to(member.parameter.device(), saved.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  }

  void list_options(const auto& field) const {
    for (size_t group = 0; group < optimizer_.param_groups().size(); ++group) {
      list_fields(static_cast<Options&>(optimizer_.param_groups()[group].options()),
                  [&](const char* name, auto& value) { field(detail::group_key(group, name), value); });
    }
  }

  [[nodiscard]] StateDict save_groups() const {
    StateDict saved;
    list_options([&](const std::string& name, auto value) { saved.set(name, static_cast<double>(value)); });
    for (const Member& member : members_) saved.set(member.prefix + "group", member.group);
    return saved;
  }

  /// The shapes and types that the entries of `saved` should have. Which of them exist depends on the steps so far.
  [[nodiscard]] StateDict expect(const StateDict& saved) const {
    StateDict wanted = save_groups();
    State blank;
    for (const Member& member : members_) {
      list_fields(blank, [&]<class Value>(const char* name, const Value& /*value*/) {
        if (!saved.contains(member.prefix + name)) return;
        if constexpr (std::is_arithmetic_v<Value>) {
          wanted.set(member.prefix + name, Value());
        } else {
          wanted.set(member.prefix + name,
                     kIsElementwise ? member.parameter.detach() : saved.get<at::Tensor>(member.prefix + name));
        }
      });
    }
    return wanted;
  }

  optim::Optimizer& optimizer_;
  std::vector<Member> members_;
};

template <class Action>
auto with_archive(const DataParallelBase& model, optim::Optimizer& optimizer, const Action& action) {
  if (dynamic_cast<optim::SGD*>(&optimizer))
    return action(Archive<optim::SGDOptions, optim::SGDParamState>(model, optimizer));
  if (dynamic_cast<optim::Adam*>(&optimizer))
    return action(Archive<optim::AdamOptions, optim::AdamParamState>(model, optimizer));
  if (dynamic_cast<optim::AdamW*>(&optimizer))
    return action(Archive<optim::AdamWOptions, optim::AdamWParamState>(model, optimizer));
  if (dynamic_cast<optim::RMSprop*>(&optimizer))
    return action(Archive<optim::RMSpropOptions, optim::RMSpropParamState>(model, optimizer));
  if (dynamic_cast<optim::Adagrad*>(&optimizer))
    return action(Archive<optim::AdagradOptions, optim::AdagradParamState>(model, optimizer));
  if (dynamic_cast<optim::LBFGS*>(&optimizer))
    return action(Archive<optim::LBFGSOptions, optim::LBFGSParamState>(model, optimizer));
  fail("cannot save the state of ", c10::demangle(typeid(optimizer).name()),
       ". Use SGD, Adam, AdamW, RMSprop, Adagrad or LBFGS, or implement lockstep::Optimizer for it");
}

/// Adds the groups that `add_param_group` had given the saved optimizer, as long as they hold only other parameters.
void add_saved_groups(const DataParallelBase& model, optim::Optimizer& optimizer, const StateDict& saved) {
  std::unordered_set<detail::TensorId> held;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) held.insert(detail::id_of(parameter));
  }
  for (size_t group = optimizer.param_groups().size(); saved.contains(detail::group_key(group, "lr")); ++group) {
    std::vector<at::Tensor> members;
    for (const auto& [name, parameter] : model.named_parameters()) {
      const std::string key = detail::state_key(name, "group");
      if (!saved.contains(key) || saved.get<size_t>(key) != group) continue;
      if (!held.insert(detail::id_of(parameter)).second) return;
      members.push_back(parameter);
    }
    optimizer.add_param_group(optim::OptimizerParamGroup(members));
  }
}

}  // namespace

double TorchOptimizer::option(size_t group, std::string_view name) const {
  detail::check_group(*this, group);
  optim::OptimizerOptions& options = optimizer_->param_groups()[group].options();
  if (name == "lr") return options.get_lr();
  double found = 0;
  with_option(options, name, [&](auto value) { found = static_cast<double>(value); });
  return found;
}

void TorchOptimizer::set_option(size_t group, std::string_view name, double value) {
  detail::check_group(*this, group);
  optim::OptimizerOptions& options = optimizer_->param_groups()[group].options();
  if (name == "lr") {
    options.set_lr(value);
  } else {
    with_option(options, name, [&]<class Value>(Value& held) { held = static_cast<Value>(value); });
  }
}

std::string TorchOptimizer::describe_options() const {
  std::ostringstream text;
  text << std::setprecision(17) << "a group count of " << group_count();
  for (size_t group = 0; group < group_count(); ++group) {
    text << "\ngroup " << group << "'s lr " << learning_rate(group);
    list_any_options(optimizer_->param_groups()[group].options(), [&](std::string_view name, auto value) {
      if (name != "lr") text << "\ngroup " << group << "'s " << name << ' ' << value;
    });
  }
  return text.str();
}

StateDict TorchOptimizer::state_dict() const {
  return with_archive(model_, *optimizer_, [](const auto& archive) { return archive.save(); });
}

void TorchOptimizer::load_state_dict(const StateDict& state) {
  auto& groups = optimizer_->param_groups();
  const size_t own_groups = groups.size();
  try {
    add_saved_groups(model_, *optimizer_, state);
    with_archive(model_, *optimizer_, [&](const auto& archive) { archive.load(state); });
  } catch (...) {
    while (groups.size() > own_groups) groups.pop_back();
    throw;
  }
  if (groups.size() > own_groups)
    log::info("The optimizer has its saved ", groups.size(), " parameter groups again, where it had ", own_groups);
}

}  // namespace lockstep
