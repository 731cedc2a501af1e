#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/distributed/arithmetic/fused_step.h>
#include <lockstep/distributed/data_parallel.h>
#include <lockstep/distributed/optim/optimizer.h>
#include <lockstep/distributed/optim/update_rule.h>

namespace lockstep {

template <class Options>
struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  Options options;
};

namespace detail {

struct Shard;
struct ShardUpdate;

/// Specialised for the rules that have kernels of their own. A rule that derives from one of those does not get them.
template <class Rule>
std::optional<FusedStep> fused_step_of(const Rule& /*rule*/, int64_t /*number*/) {
  return std::nullopt;
}

/// An UpdateRule of any type.
class AnyRule {
 public:
  virtual ~AnyRule() = default;
  [[nodiscard]] virtual std::vector<RuleOption> options() = 0;
  [[nodiscard]] virtual std::vector<std::string> state_names() const = 0;
  [[nodiscard]] virtual bool needs_whole_parameters() const = 0;
  [[nodiscard]] virtual std::optional<FusedStep> fused_step(int64_t number) const = 0;
  virtual void check() const = 0;
  virtual void update(const ParameterSlice& slice) const = 0;
};

template <UpdateRule Rule>
struct HeldRule final : AnyRule {
  explicit HeldRule(Rule held) : rule(std::move(held)) {}

  [[nodiscard]] std::vector<RuleOption> options() override { return rule.options(); }
  [[nodiscard]] std::vector<std::string> state_names() const override { return rule.state_names(); }
  [[nodiscard]] std::optional<FusedStep> fused_step(int64_t number) const override {
    return fused_step_of(rule, number);
  }
  void update(const ParameterSlice& slice) const override { rule.update(slice); }

  [[nodiscard]] bool needs_whole_parameters() const override {
    if constexpr (requires { rule.kNeedsWholeParameters; }) return rule.kNeedsWholeParameters;
    return false;
  }

  void check() const override {
    if constexpr (requires(Rule& editable) { editable.check(); }) rule.check();
  }

  Rule rule;
};

struct RuleGroup {
  template <UpdateRule Rule>
  RuleGroup(std::vector<at::Tensor> members, const Rule& chosen)
      : parameters(std::move(members)),
        rule(std::make_shared<HeldRule<Rule>>(chosen)),
        options(rule->options()),
        state_names(rule->state_names()) {}

  std::vector<at::Tensor> parameters;
  std::shared_ptr<AnyRule> rule;
  std::vector<RuleOption> options;
  std::vector<std::string> state_names;
};

/// The part of ShardedOptimizer that does not depend on the rule. Its groups may have different ones.
class ShardedOptimizerBase : public Optimizer {
 public:
  ShardedOptimizerBase(const ShardedOptimizerBase&) = delete;
  ShardedOptimizerBase& operator=(const ShardedOptimizerBase&) = delete;
  ~ShardedOptimizerBase() override;

  /// A collective. It leaves a parameter that no rank used as it is, with its state and step count.
  void step() override;
  void zero_grad() override;

  [[nodiscard]] size_t group_count() const override { return groups_.size(); }
  [[nodiscard]] double option(size_t group, std::string_view name) const override { return find(group, name).get(); }
  void set_option(size_t group, std::string_view name, double value) override { find(group, name).set(value); }

  [[nodiscard]] StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;
  [[nodiscard]] std::function<StateDict()> detail_sharded_saver() const override;

 protected:
  ShardedOptimizerBase(const DataParallelBase& model, std::vector<RuleGroup> groups);

  template <class Rule>
  [[nodiscard]] Rule& rule_of(size_t group) const {
    check_group(*this, group);
    return static_cast<HeldRule<Rule>&>(*groups_[group].rule).rule;
  }

 private:
  [[nodiscard]] const RuleOption& find(size_t group, std::string_view name) const;
  [[nodiscard]] bool counts_steps(size_t group) const;
  [[nodiscard]] bool must_know_of_skip() const;
  [[nodiscard]] uint64_t fingerprint() const;
  [[nodiscard]] ShardUpdate plan_update();
  void report_memory() const;
  [[nodiscard]] StateDict options_state() const;
  [[nodiscard]] StateDict own_shares() const;

  std::shared_ptr<Step> step_;
  std::vector<RuleGroup> groups_;
  std::vector<Shard> shards_;
  std::vector<size_t> slots_;          ///< Of those.
  mutable bool gives_shares_ = false;  ///< Whether `state_dict` leaves the tensors divided.
};

}  // namespace detail

/// An optimizer whose state and work are divided among the ranks (ZeRO stage 1). `Rule` gives the arithmetic; groups,
/// schedulers, clipping, loss scaling, master weights and checkpoints come with it.
template <UpdateRule Rule>
class ShardedOptimizer : public detail::ShardedOptimizerBase {
 public:
  explicit ShardedOptimizer(const DataParallelBase& model, const Rule& options = {})
      : ShardedOptimizerBase(model, {detail::RuleGroup(model.parameters(), options)}) {}

  /// A template only so that GCC 12 prefers the first for options in braces.
  template <class = void>
  ShardedOptimizer(const DataParallelBase& model, const std::vector<ParameterGroup<Rule>>& groups)
      : ShardedOptimizerBase(model, with_rules(groups)) {}

  /// They may be changed between steps, in the same way on every rank.
  Rule& options(size_t group = 0) { return rule_of<Rule>(group); }
  [[nodiscard]] const Rule& options(size_t group = 0) const { return rule_of<Rule>(group); }

 private:
  static std::vector<detail::RuleGroup> with_rules(const std::vector<ParameterGroup<Rule>>& groups) {
    std::vector<detail::RuleGroup> converted;
    converted.reserve(groups.size());
    for (const ParameterGroup<Rule>& group : groups) converted.emplace_back(group.parameters, group.options);
    return converted;
  }
};

}  // namespace lockstep
