#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <lockstep/distributed/world.h>
#include <lockstep/engine/data/batch.h>
#include <lockstep/engine/data/delivery.h>

namespace lockstep {

struct DataLoaderOptions {
  /// The samples in one batch over all ranks. It need not be a multiple of the rank count.
  int64_t global_batch_size = 1;

  /// A new order for each epoch.
  bool shuffle = false;

  /// Leaves out a short last batch.
  bool drop_last = false;

  /// Threads that load batches ahead. With none, the training thread loads each, which is best for a TensorDataset.
  int workers = 0;

  /// How many batches each worker may be ahead.
  int prefetch = 2;

  /// By default, the world's.
  std::optional<uint64_t> seed;

  /// Whether a batch's tensors arrive on the rank's device. For a type of one's own, see `Batch::for_each_tensor`.
  bool upload = true;

  /// Replaces a Batch's inputs once they are on the device, as `Normalize` does. On the CPU, the workers call it.
  std::function<at::Tensor(const at::Tensor& inputs)> on_device = {};

  /// One for each sample. Samples are then drawn in proportion to them, with replacement: `samples_per_epoch` times, or
  /// as many times as there are samples.
  std::vector<double> weights = {};
  std::optional<int64_t> samples_per_epoch = {};

  /// One for each sample. Each batch then holds samples of similar length. A shuffle changes the order of the batches,
  /// and that of the samples of equal length.
  std::vector<int64_t> lengths = {};

  /// With `lengths`, and in place of `global_batch_size`: the most that a batch's rows times its longest may be.
  std::optional<int64_t> max_tokens = {};

  /// Whether a sample of the data is read, for the ranks and a resume to compare. Turn it off if the ranks' data
  /// differs on purpose.
  bool compare_data = true;

  // With any of these, a rank computes its share of a batch in several pieces, each loaded and collated by itself.
  // The batches, the steps and the gradient stay the same but for rounding and dropout, so a resume may change them.
  // The model runs once for each piece, though: a batch norm takes the statistics of its piece, or of the ranks'
  // present pieces if it is synchronised. Supervised engines and `predict` take such a loader as it is. A loop or a
  // step of one's own needs `in_pieces`.

  /// The most rows that a rank computes at once, to save memory. In exact mode it must be at least the piece size.
  std::optional<int64_t> micro_batch_size = {};

  /// One count for each sample. The ranks then get equal work in place of equal rows, and compute it in pieces of like
  /// length, so that little is padding, or with PackCollate in one piece. Outputs come in the order of the pieces,
  /// except from `predict`. In exact mode a batch is only put longest first before it is cut.
  ///
  /// `lengths` saves padding by choosing which samples make a batch, and this leaves that choice alone. With both,
  /// `lengths` chooses the batches and this divides them.
  std::vector<int64_t> tokens = {};

  /// With `tokens`: the most that a rank computes at once, padding included, to save memory. A longer sample is a piece
  /// by itself.
  std::optional<int64_t> micro_batch_tokens = {};
};

namespace detail {

/// Throws unless the batch size and the workers' options make sense.
Prefetcher::Limits checked_limits(const World& world, const DataLoaderOptions& options);

/// How a loader's batches reach the rank's device.
template <class BatchType>
Delivery::Route route_for(const World& world, const DataLoaderOptions& options, bool looks_ahead) {
  Delivery::Route route{
      .device = options.upload ? world.device() : at::kCPU,
      .for_each_tensor = [](void* batch,
                            const TensorVisitor& visit) { for_each_tensor(*static_cast<BatchType*>(batch), visit); },
      .looks_ahead = looks_ahead};
  if (!options.on_device) return route;
  if constexpr (std::same_as<BatchType, Batch>) {
    route.on_device = [change = options.on_device](void* delivered) {
      Batch& batch = *static_cast<Batch*>(delivered);
      if (batch.inputs.defined()) batch.inputs = change(batch.inputs);
      if (!batch.inputs.defined() && !batch.fields.empty())
        fail("on_device changes a batch's inputs, and this one has only fields");
    };
    return route;
  } else {
    fail("on_device changes the inputs of a lockstep::Batch, and this loader's batches are of another type");
  }
}

}  // namespace detail
}  // namespace lockstep
