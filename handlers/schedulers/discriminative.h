#pragma once

#include <string>
#include <vector>

#include <lockstep/distributed/optim/sharded_optimizer.h>

// Discriminative learning rates, for fine-tuning: the further a layer is from the top, the slower it learns.

namespace lockstep {

/// A model's parameters by layer. `pattern` is a regular expression that is searched for in each name, and whose one
/// capture names the layer, as `layers\.(\d+)\.` does. Group 1 is the top layer: that with the highest number, or else
/// the last in the model. Group 0 has the parameters that do not match, and may be empty.
///
/// It is an error if nothing matches, or if a parameter, being tied or matching twice, would be in two groups.
std::vector<std::vector<at::Tensor>> layer_groups(const DataParallelBase& model, const std::string& pattern);

/// The same for one of Lockstep's optimizers, with `options` for every group.
template <class Options>
std::vector<ParameterGroup<Options>> layer_groups(const DataParallelBase& model, const std::string& pattern,
                                                  const Options& options) {
  std::vector<ParameterGroup<Options>> groups;
  for (auto& parameters : layer_groups(model, pattern)) groups.push_back({std::move(parameters), options});
  return groups;
}

/// Gives each group k the rate of group 0 divided by `factor` to the power of k, so calling it again changes nothing.
/// With a Scheduler, use its `discriminative_factor`.
void set_discriminative_rates(Optimizer& optimizer, double factor);

namespace detail {

double discriminative_divisor(double factor, size_t group);

}  // namespace detail
}  // namespace lockstep
