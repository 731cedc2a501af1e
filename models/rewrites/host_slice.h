#pragma once

// The part of a graph that some of its values come from, where the host can compute those by itself.

#include <map>
#include <optional>
#include <set>
#include <vector>

#include <lockstep/models/exported/program.h>
#include <lockstep/models/rewrites/dataflow.h>

namespace lockstep::detail::exported {

struct HostSlice {
  std::set<size_t> places;

  /// What it reads: the caller's tensors, and those that the model holds and nothing loads.
  std::set<ValueId> inputs;
  std::set<ValueId> constants;

  /// Integers, and tensors that count only by their shapes and types. Both follow from a call's sizes.
  std::set<ValueId> shapes;
};

class HostSlicer {
 public:
  HostSlicer(const Graph& graph, const Dataflow& flow, const std::vector<HeldInput>& held);

  /// Nothing, if they depend on a parameter, a random number, or an input of more than a number for each token.
  [[nodiscard]] std::optional<HostSlice> slice_for(const std::vector<ValueId>& wanted) const;

  /// The last of the slice's values that come from its inputs and still have only a number for each token. The inputs
  /// reach `wanted` through these alone.
  [[nodiscard]] std::vector<ValueId> digests_of(const HostSlice& slice, const std::vector<ValueId>& wanted) const;

  /// A graph for values of the slice. It takes the slice's inputs, constants and shapes, in that order.
  [[nodiscard]] Graph graph_for(const HostSlice& slice, const std::vector<ValueId>& wanted) const;

  [[nodiscard]] const Value& value(ValueId id) const { return graph_.values[id]; }
  [[nodiscard]] const at::Tensor& constant(ValueId id) const { return held_.at(id)->tensor; }

 private:
  [[nodiscard]] bool is_size(ValueId id) const;
  [[nodiscard]] bool take_source(ValueId id, HostSlice& slice) const;

  const Graph& graph_;
  const Dataflow& flow_;
  std::map<ValueId, const HeldInput*> held_;
};

/// The results of such a graph for `arguments` on the host, without gradients.
Stack run_on_host(const Graph& graph, Stack arguments);

}  // namespace lockstep::detail::exported
