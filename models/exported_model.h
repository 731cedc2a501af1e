#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/core/batch_norm_hook.h>
#include <lockstep/core/module.h>
#include <lockstep/core/tensor_tree.h>

namespace torch::nn {
class Module;
}

namespace lockstep {

enum class BatchNormMode : uint8_t {
  /// Each rank normalises by its own rows, as in PyTorch.
  PerRank,

  /// By the rows of all ranks, once DataParallel has wrapped the model, as with `SyncBatchNorm`.
  Synchronized,

  /// By the running statistics, which stay as they are. The layers' weights and biases still train.
  Frozen,
};

/// Changes to the graph that make it faster. They alter only rounding, and draw the same random numbers.
struct GraphRewrites {
  /// GELU or SiLU that is written out in arithmetic becomes one operator.
  bool activations = true;

  /// Where only one position of a sequence is read, as in BERT and ViT, the layers before that compute only that one.
  bool unused_positions = true;

  /// Attention skips what its mask hides, so a packed row costs what its samples cost, and grouped queries share their
  /// keys. On a GPU that allows flash attention, whose dropout draws other masks.
  bool attention_masks = true;

  /// The model's own loss is computed as `lockstep::cross_entropy` is, so do not edit the logits before backward.
  /// Where only the loss is wanted, the layer before it joins it, as in `lockstep::linear_cross_entropy`.
  bool cross_entropy = true;

  // On the CPU, each of these takes one pass over the memory in forward and one in backward, and keeps less in between.
  bool norms = true;      ///< An RMS norm.
  bool rotations = true;  ///< A rotary embedding.
  bool gates = true;      ///< An activation times another tensor, as in SwiGLU.

  /// A LoRA's result is scaled and added to its layer's within the product.
  bool adapters = true;

  /// A frozen 16-bit weight of a float32 model is never kept in float32.
  bool narrow_weights = true;

  static GraphRewrites none() { return {false, false, false, false, false, false, false, false, false}; }
};

struct ExportedModelOptions {
  BatchNormMode batch_norm = BatchNormMode::PerRank;

  /// Runs each block as `lockstep::recompute` does. The blocks are the elements of the outermost ModuleLists and
  /// Sequentials, such as "encoder.layer.0".
  bool recompute = false;

  GraphRewrites rewrites;

  /// Takes the model's own loss on a batch as the mean of its losses on the shares, each by its rows. That is for one
  /// that would be refused, such as a contrastive loss, and the result then depends on how the batch is divided.
  bool loss_counts_by_rows = false;
};

/// An input or output of an exported model.
struct TensorInfo {
  std::string name;  ///< Its path, such as "input_ids" or "batch.images".
  at::ScalarType type;

  /// -1 where it is dynamic.
  std::vector<int64_t> sizes;

  /// At export. -1 where it depends on the inputs' values.
  std::vector<int64_t> example_sizes;
};

/// A model that was defined in Python, and saved by `torch.export.save` or `lockstep_export.export`. It runs on
/// LibTorch's operators and autograd, and starts on the CPU in training mode. Copies refer to the same model.
class ExportedModel {
 public:
  /// Runs no code from the file. Throws if that is damaged, or needs anything that this program lacks.
  explicit ExportedModel(const std::filesystem::path& path, const ExportedModelOptions& options = {});

  /// Takes the tensors of Python's `forward`, by position or by name:
  ///
  ///   model(ids, mask)
  ///   model({{"input_ids", ids}, {"attention_mask", mask}})
  ///
  /// Other arguments were fixed at export, and are left out. The result is nested as Python's is.
  template <std::convertible_to<TensorTree>... Inputs>
  TensorTree forward(const Inputs&... inputs) const {
    TensorTree arguments;
    (arguments.add("", inputs), ...);
    return run(arguments).outputs;
  }
  TensorTree forward(std::initializer_list<TensorTree::Field> inputs) const { return run(inputs).outputs; }

  template <std::convertible_to<TensorTree>... Inputs>
  TensorTree operator()(const Inputs&... inputs) const {
    return forward(inputs...);
  }
  TensorTree operator()(std::initializer_list<TensorTree::Field> inputs) const { return forward(inputs); }

  struct Result {
    TensorTree outputs;

    /// The output named "loss", or else the only one that is a single number. Otherwise undefined.
    at::Tensor loss;

    /// The output of this name. Without one, if the loss is one mean, how many it is the mean of. Otherwise undefined.
    at::Tensor loss_weight;
  };

  /// `forward`, and what a step needs of a model that returns its own loss.
  [[nodiscard]] Result run(const TensorTree& inputs) const;
  [[nodiscard]] bool returns_loss() const;

  /// The same model, whose `run` leaves `outputs` empty. A language model then skips its output layer where there is no
  /// label, and its logits never exist whole. Throws if the model returns no loss.
  [[nodiscard]] ExportedModel only_loss() const;

  /// Those of the present mode, in order.
  [[nodiscard]] std::vector<TensorInfo> inputs() const;
  [[nodiscard]] std::vector<TensorInfo> outputs() const;

  /// Under Python's names. A tied parameter appears under each.
  [[nodiscard]] std::vector<NamedTensor> named_parameters() const;

  /// Each once.
  [[nodiscard]] std::vector<at::Tensor> parameters() const;

  /// Those of Python's `state_dict`, and the non-persistent ones that the model updates.
  [[nodiscard]] std::vector<NamedTensor> named_buffers() const;

  /// The latter, which checkpoints hold and `save_weights` leaves out.
  [[nodiscard]] std::vector<std::string> non_persistent_buffers() const;

  /// Leaving training throws if the file has only that graph, and it does more than dropout and batch statistics.
  void train(bool on = true) const;
  void eval() const { train(false); }
  [[nodiscard]] bool is_training() const;

  void to(at::Device device) const;

  /// The model as part of a larger one: `register_module("backbone", backbone.torch_module())`. Its mode, its device
  /// and its tensors are this model's.
  [[nodiscard]] std::shared_ptr<torch::nn::Module> torch_module() const;

  // For the rest of the library.

  /// Throws if the model could not run on a share of so many rows, or in that mode at all.
  void detail_check_rows(int64_t rows, bool training) const;
  void detail_check_mode(bool training) const;

  /// With the targets where a model that returns its own loss takes them.
  [[nodiscard]] TensorTree detail_with_targets(TensorTree arguments, const at::Tensor& targets) const;

  /// The error for a loss that cannot be had from the shares of a batch. Empty if it can.
  [[nodiscard]] std::string detail_loss_refusal(bool training) const;

  /// How many numbers the loss needs added up over a step's shares, or 0. They are `detail_counts`, and then the rows.
  [[nodiscard]] int64_t detail_count_size(bool training) const;
  [[nodiscard]] std::vector<at::Tensor> detail_counts(const TensorTree& inputs) const;

  /// `run`, with a loss that counts by rows, given those `totals` and the step's rows over the share's as `scale`.
  [[nodiscard]] Result detail_run_share(const TensorTree& inputs, at::Tensor totals, at::Tensor scale) const;

  [[nodiscard]] detail::BatchNormHook& detail_batch_norm_hook() const;

 private:
  class Root;
  std::shared_ptr<Root> root_;
  bool gives_only_loss_ = false;
};

}  // namespace lockstep
