#pragma once

#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/distributed/optim/optimizer.h>
#include <lockstep/distributed/optim/update_step.h>

namespace lockstep {

template <class Options>
struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  Options options;
};

namespace detail {

class Collectives;
class TensorCollectives;

/// One of a group's options, by the name under which it is saved.
struct OptionRef {
  const char* name;
  double* number = nullptr;
  bool* flag = nullptr;

  [[nodiscard]] double get() const { return number != nullptr ? *number : static_cast<double>(*flag); }

  void set(double value) const {
    if (number != nullptr) *number = value;
    if (flag != nullptr) *flag = value != 0;
  }
};

/// An optimizer whose state is divided among the ranks (ZeRO stage 1): each reduces, updates and publishes its part of
/// every bucket. On one node's CPUs those are a single pass over shared memory.
class ShardedOptimizer : public Optimizer {
 public:
  ShardedOptimizer(const ShardedOptimizer&) = delete;
  ShardedOptimizer& operator=(const ShardedOptimizer&) = delete;
  ~ShardedOptimizer() override;

  /// A collective. It leaves a parameter that no rank used as it is, with its state and step count.
  void step() override;
  void zero_grad() override;

  [[nodiscard]] double option(size_t group, std::string_view name) const override { return find(group, name).get(); }
  void set_option(size_t group, std::string_view name, double value) override { find(group, name).set(value); }

  [[nodiscard]] StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 protected:
  /// `moment_names` are those of the state that it can keep for each element.
  ShardedOptimizer(const DataParallelBase& model, const std::vector<std::vector<at::Tensor>>& groups,
                   std::vector<std::string> moment_names);

  [[nodiscard]] virtual std::vector<OptionRef> options_of(size_t group) const = 0;
  virtual void check_options(size_t group) const = 0;
  [[nodiscard]] virtual bool uses_moments(size_t group) const = 0;

  /// `number` counts, from 1, the parameter's steps in which moments were used.
  [[nodiscard]] virtual UpdateStep step_of(size_t group, int64_t number) const = 0;

 private:
  struct Member {
    size_t slot;
    size_t group;
    int64_t steps = 0;

    /// On the generic route, `steps` without those that the device skipped. Defined once `steps` is above 0.
    at::Tensor steps_on_device;

    /// On the generic route, this rank's elements of the parameter, its gradient and each moment, kept since cutting
    /// them costs more than launching their update.
    std::vector<at::Tensor> parts;
  };

  [[nodiscard]] OptionRef find(size_t group, std::string_view name) const;
  [[nodiscard]] const std::vector<at::Tensor>& moments_of(size_t bucket);
  [[nodiscard]] uint64_t fingerprint() const;
  void count_step();
  void update_on_host(const Member& member);
  [[nodiscard]] const std::vector<at::Tensor>& parts_of(Member& member);
  [[nodiscard]] bool can_divide_in_place() const;
  void update_with_aten();
  void update_and_publish(Collectives& host);
  void update_and_publish(TensorCollectives& ranks);
  [[nodiscard]] StateDict options_state() const;

  std::shared_ptr<Reducer> reducer_;
  std::vector<Member> members_;
  std::map<size_t, std::vector<Member*>> updated_;  ///< In this step, by bucket.
  std::vector<std::string> moment_names_;
  std::vector<std::vector<at::Tensor>> moments_;  ///< For this rank's part of each bucket, made at first use.
};

/// Holds the groups' options.
template <class Options>
class ShardedOptimizerWith : public ShardedOptimizer {
 public:
  /// They may be changed between steps, in the same way on every rank.
  Options& options(size_t group = 0) { return editable_options(group); }
  [[nodiscard]] const Options& options(size_t group = 0) const { return editable_options(group); }

  [[nodiscard]] size_t group_count() const override { return options_.size(); }

 protected:
  ShardedOptimizerWith(const DataParallelBase& model, const std::vector<ParameterGroup<Options>>& groups,
                       std::vector<std::string> moment_names)
      : ShardedOptimizer(model, parameters_of(groups), std::move(moment_names)) {
    for (const auto& group : groups) options_.push_back(group.options);
  }

  [[nodiscard]] Options& editable_options(size_t group) const {
    detail::check_group(*this, group);
    return options_[group];
  }

 private:
  static std::vector<std::vector<at::Tensor>> parameters_of(const std::vector<ParameterGroup<Options>>& groups) {
    std::vector<std::vector<at::Tensor>> parameters;
    parameters.reserve(groups.size());
    for (const auto& group : groups) parameters.push_back(group.parameters);
    return parameters;
  }

  mutable std::vector<Options> options_;
};

/// Throws unless `value` is at least 0 and below `limit`.
void check_option(const char* optimizer, const char* name, double value,
                  double limit = std::numeric_limits<double>::infinity());

}  // namespace detail
}  // namespace lockstep
