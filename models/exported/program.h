#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/models/exported/graph.h>
#include <lockstep/models/exported/input_check.h>
#include <lockstep/models/exported/loss_rule.h>
#include <lockstep/models/exported/structure.h>

namespace lockstep::detail::exported {

/// The newest version of torch.export's schema that can be read.
inline constexpr int64_t kSchemaMajor = 8;
inline constexpr int64_t kSchemaMinor = 20;

/// The output by which a model says how much its loss counts.
inline constexpr std::string_view kLossWeightName = "loss_weight";

/// An input of the graph that the model holds.
struct HeldInput {
  enum class Kind : uint8_t { Parameter, Buffer, NonPersistentBuffer, Constant };

  std::string name;
  Kind kind;
  size_t place;  ///< Among the graph's inputs.
  at::Tensor tensor;
  bool is_written = false;

  /// Whether it was on the CPU while the model was on an accelerator.
  bool stays_on_cpu = false;
};

/// A graph, and what its inputs and outputs mean.
struct Program {
  Graph graph;

  std::vector<HeldInput> held;
  Structure parameters;
  InputCheck check;
  Structure results;

  /// The place among the outputs of the model's own loss.
  std::optional<size_t> loss;
  LossRule loss_rule;

  /// Like `graph`, but with None for all outputs beside the loss and its weight. Nothing if there are no such outputs.
  std::optional<Graph> loss_graph;

  /// The `GraphRewrites` that changed it, each with its number of places: "activations (6)".
  std::vector<std::string> rewritten;

  c10::DeviceType exported_on = c10::kCPU;
  std::string written_by;
};

/// From an ExportedProgram's JSON, without the held tensors. `problems` is as for `read_graph`, and
/// `signature` as for `read_input_structure`.
Program read_program(const Json& json, const Json& signature, std::vector<std::string>& problems);

/// The path and the type of each of the caller's outputs that is a tensor.
std::vector<std::pair<std::string, TensorMeta>> tensor_outputs(const Program& program);

/// The graph's outputs, with numbers as tensors of no dimensions, for the flat `inputs` of a caller. With `only_loss`,
/// the others may be undefined. See `Call` for the rest.
std::vector<at::Tensor> run_program(const Program& program, std::vector<at::Tensor> inputs, c10::Device device,
                                    const BatchNormFunction& batch_norm, std::shared_ptr<const void> owner = nullptr,
                                    std::shared_ptr<LossCounts> counts = std::make_shared<LossCounts>(),
                                    bool only_loss = false);

/// What the loss's rule counts in those inputs, but for their rows. It runs only the little that these depend on.
std::vector<at::Tensor> count_for_loss(const Program& program, std::vector<at::Tensor> inputs, c10::Device device);

/// A checksum of what a program computes, as it was read and with its tensors: the operators that lead to its outputs
/// or that write, their arguments, and the held tensors that no checkpoint has. It leaves out what differs between two
/// exports of one model: weights, paths, the names and order of nodes, assertions, example sizes and the device.
std::string graph_digest(const Program& program);

}  // namespace lockstep::detail::exported
