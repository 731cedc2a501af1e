#pragma once

#include <filesystem>
#include <vector>

#include <lockstep/engine/data/batch.h>
#include <lockstep/engine/loss.h>
#include <lockstep/models/exported_model.h>

namespace lockstep::jobs {

/// The field of a batch that holds those which are for the loss, and not for the model.
inline constexpr const char* kLossFields = "for the loss";

/// Whether an input of this name is meant for a batch's targets.
bool is_name_of_targets(std::string_view name);

/// An exported function of predictions, targets and further fields, which returns their mean loss. It counts by its
/// output "loss_weight", or by what its graph takes one mean over, or else by rows.
class LossFile {
 public:
  /// Throws unless it is such a function, with nothing to train.
  explicit LossFile(const std::filesystem::path& path);

  /// The predictions, the targets, and then the fields.
  [[nodiscard]] const std::vector<TensorInfo>& inputs() const { return inputs_; }

  void to(at::Device device) const { function_.to(device); }

  WeightedLoss operator()(const at::Tensor& predictions, const Batch& batch) const;

  /// Throws unless the losses of uneven shares of this batch, by their weights, give the loss and the gradient of the
  /// whole. `rows` names the batch in the message.
  void check_shares(const at::Tensor& predictions, const Batch& batch, const std::string& rows) const;

 private:
  std::string title_;
  ExportedModel function_;
  std::vector<TensorInfo> inputs_;
};

}  // namespace lockstep::jobs
