#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/core/module.h>
#include <lockstep/core/precision.h>
#include <lockstep/core/sharding.h>
#include <lockstep/core/tensor_tree.h>
#include <lockstep/distributed/parallel/module_access.h>
#include <lockstep/distributed/world.h>
#include <lockstep/formats/state_dict.h>

namespace lockstep {

class DataParallelBase;

struct DataParallelOptions {
  /// Gradients travel in buckets of about this size. Smaller ones start sooner, and larger ones cost less each.
  int64_t bucket_bytes = int64_t{8} << 20U;

  /// Whether finished buckets travel while backward is still running.
  bool overlap = true;

  /// Stores 4- and 5-dimensional parameters channels-last, in which convolutions run faster. Their outputs then are
  /// channels-last too, so the model must use `reshape` or `flatten` on them rather than `view`.
  bool channels_last = false;

  /// Gradients are summed in units of this weight. While it is 1, the ranks agree on a unit for float16 parameters or
  /// compression in each step's first micro-batch, which is then a collective. A value near a step's total weight
  /// spares that.
  double nominal_weight = 1;

  /// The type in which float32 gradients travel over the back end. A 16-bit one halves that traffic, and rounds the
  /// sums. Ranks that share memory skip it if Lockstep's optimizers hold all parameters, gradients are not sharded,
  /// and exact mode is off.
  Precision compression = Precision::Float32;

  /// Set it if the model's forward or backward calls collectives. SyncBatchNorm is found without it. Every rank must
  /// then run the model on every micro-batch, if need be with no rows, and gradients travel after backward.
  /// Backward runs even at a weight of 0, where the loss's gradient must be finite: divide by a count of at least 1.
  bool holds_collectives = false;

  /// Lets the parameters that one of Lockstep's optimizers has updated travel behind the next fetch and forward pass.
  /// Each operator then waits for those that it uses, and the results are the same. Code that reads a parameter's
  /// memory itself must first call `await_parameters`: that is `data_ptr`, `accessor`, `torch::save` and `pickle_save`.
  bool overlap_parameters = false;

  /// What the ranks divide among them, for a model that does not fit otherwise. It needs one of Lockstep's optimizers.
  ///
  /// Sharded gradients travel in every micro-batch, and `.grad()` is undefined until `backward`. Sharded
  /// parameters are gathered, a bucket at a time, when an operator uses them. Ranks may differ in which they use: one
  /// that waits in a collective of the model's world serves the others meanwhile. Writing to one is a collective.
  Sharding sharding = Sharding::Optimizer;

  /// Divides among the ranks of each node, and repeats that on every node, so that only gradients leave it.
  bool shard_within_node = false;

  /// Calls `compare_replicas` in one of every so many steps.
  std::optional<int64_t> compare_replicas_every = {};
};

/// How much a mean loss counts: the number of samples or tokens that it is the mean of, as a number or a tensor.
class Weight {
 public:
  template <detail::Number Count>
  Weight(Count count) : number_(static_cast<double>(count)) {}  // NOLINT(google-explicit-constructor)
  Weight(at::Tensor count);                                     // NOLINT(google-explicit-constructor)

  /// For a tensor on a GPU, this waits for it.
  [[nodiscard]] double value() const;

  /// As a float64 tensor of no dimensions on `device`, without waiting for a GPU that holds it.
  [[nodiscard]] at::Tensor tensor(at::Device device) const;

 private:
  friend class DataParallelBase;

  double number_ = 0;
  at::Tensor tensor_;
};

struct BackwardOptions {
  /// Keeps the graph, so that a later call can go through it again.
  bool retain_graph = false;

  /// Other wrapped models that the loss should train too.
  std::vector<std::reference_wrapper<DataParallelBase>> together_with;
};

namespace detail {

class Step;

/// Adds advice to an error of a forward pass that comes from dividing the batch.
void add_ways_out(c10::Error& error, const World& world);

/// Runs `build`, in which `block_built` shards parameters if the options say so.
void build_in_blocks(const World& world, const DataParallelOptions& options, const std::function<void()>& build);

template <class Module, class Build>
Module built_in_blocks(const World& world, const DataParallelOptions& options, Build& build) {
  std::optional<Module> module;
  build_in_blocks(world, options, [&] { module.emplace(build()); });
  return std::move(module).value();
}

}  // namespace detail

/// The part of DataParallel that does not depend on the module's type. Copies refer to the same model.
///
/// A step is any number of `accumulate` calls and one `backward`. Its gradient is that of the weighted mean of all
/// their losses on all ranks, so it does not depend on how the samples were divided. Each step starts from zero.
class DataParallelBase {
 public:
  /// Adds a micro-batch to the step, without communication unless gradients are sharded. Only this model's parameters
  /// get gradients. With a weight of 0 the loss is ignored, and may be NaN. It may be undefined too. But see
  /// `DataParallelOptions::holds_collectives`, with which it is a collective, as it is in exact mode.
  void accumulate(const at::Tensor& mean_loss, const Weight& weight, const BackwardOptions& options = {});

  /// Adds the step's last micro-batch, and combines the gradients of all ranks. A collective: a rank with no samples
  /// calls `backward({}, 0)`.
  ///
  /// Afterwards `.grad()` holds the step's gradient, or is undefined for a parameter that no rank used. But if
  /// Lockstep's optimizers hold all the parameters, they finish the reduction themselves. Reading `.grad()` before
  /// their step then calls `finish_gradients`, so every rank has to read it, or none.
  void backward(const at::Tensor& mean_loss, const Weight& weight, const BackwardOptions& options = {});

  /// Puts the latest step's gradient in `.grad()` on every rank, whatever the optimizer. It works from `backward`
  /// until `zero_grad` or the next step. A collective.
  void finish_gradients();

  /// Scales the step's gradient so that its 2-norm is at most `max_norm`, and returns the norm before, on the rank's
  /// device. A collective, for between `backward` and the optimizer's step.
  at::Tensor clip_grad_norm(double max_norm);

  /// See `DataParallelOptions::overlap_parameters`. It is no collective. On a GPU, the current stream waits.
  void await_parameters() const;

  /// Discards the gradients, and the step so far. To drop a step whose gradients have begun to travel, as sharded ones
  /// do, call it on every rank: the module's own `zero_grad` cannot clear those.
  void zero_grad();

  /// The weighted mean loss of the latest step, over all ranks, on the rank's device. NaN if it had no weight.
  [[nodiscard]] at::Tensor loss() const;

  /// See `DataParallelOptions::holds_collectives`.
  [[nodiscard]] bool holds_collectives() const;

  /// Whether `accumulate` has been called since the last `backward`.
  [[nodiscard]] bool is_accumulating() const;

  void train();

  /// Switches to evaluation and calls `sync_buffers`. A collective, unlike the module's own `eval`.
  void eval();

  /// Gives all ranks rank 0's buffers, such as batch-norm statistics. One whose shape differs between ranks, as
  /// a cache's may, is left alone. A collective.
  void sync_buffers();

  /// Gives all ranks the parameters and buffers of `root`, as after loading weights there. Sharded parameters have one
  /// value already. A collective.
  void broadcast_weights(int root = 0);

  /// A checksum of rank 0's weights, in eight hexadecimal digits, by which to compare runs. A collective.
  [[nodiscard]] std::string fingerprint() const;

  /// Throws, naming the ranks and a parameter, if some replica differs from the others in any bit, as one on faulty
  /// hardware comes to. Only checksums travel. A collective.
  void compare_replicas() const;

  [[nodiscard]] std::vector<NamedTensor> named_parameters() const { return module_->parameters(); }
  [[nodiscard]] std::vector<NamedTensor> named_buffers() const { return module_->buffers(); }
  [[nodiscard]] std::vector<std::string> non_persistent_buffers() const { return module_->non_persistent_buffers(); }

  /// Each parameter once, even if it is tied, as `torch::optim` needs them.
  [[nodiscard]] std::vector<at::Tensor> parameters() const;

  [[nodiscard]] const World& world() const { return world_; }

  /// The parameters and buffers, which parameters are frozen, and each submodule's mode.
  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

  // For the rest of the library.
  [[nodiscard]] std::function<StateDict()> detail_sharded_saver() const {
    return [this] { return state_dict(); };
  }
  [[nodiscard]] const std::shared_ptr<detail::Step>& detail_step() const { return step_; }
  [[nodiscard]] detail::ModuleAccess& detail_module() const { return *module_; }

  /// For each call of the module. Throws if a file from which frozen parameters are mapped has changed.
  void detail_check_files() const;

 protected:
  DataParallelBase(World world, std::shared_ptr<detail::ModuleAccess> module, const DataParallelOptions& options);

 private:
  void add_micro_batch(const at::Tensor& mean_loss, const Weight& count, const BackwardOptions& options, bool last);

  World world_;
  std::shared_ptr<detail::ModuleAccess> module_;
  std::shared_ptr<detail::Step> step_;
};

/// One rank's replica of an ExportedModel, a `torch::nn::Module` or a `torch::jit::Module`, given by value, holder or
/// pointer.
///
/// Wrapping is a collective. It checks that all ranks hold the same model, moves it to the rank's device, gives it rank
/// 0's weights, and puts the trainable parameters in flat memory. They can still be edited in place, or frozen, but not
/// moved, converted or replaced; and one that is frozen now cannot be trained later. On the CPU, a frozen one that has
/// the values of the file that it was loaded from is mapped from there, so that a node's ranks share its memory.
template <ModuleLike Module>
class DataParallel : public DataParallelBase {
 public:
  DataParallel(const World& world, Module module, const DataParallelOptions& options = {})
      : DataParallelBase(world, std::make_shared<detail::HeldModule<Module>>(std::move(module)), options) {}

  /// Wraps what `build()` returns. With sharded parameters no rank then holds the whole model, if it is an
  /// ExportedModel or calls `block_built` as it goes.
  template <class Build>
    requires(!ModuleLike<Build> && std::is_invocable_r_v<Module, Build&>)
  DataParallel(const World& world, Build build, const DataParallelOptions& options = {})
      : DataParallel(world, detail::built_in_blocks<Module>(world, options, build), options) {}

  [[nodiscard]] auto& module() const { return static_cast<detail::HeldModule<Module>&>(detail_module()).get(); }
  auto* operator->() const { return &module(); }

  template <class... Arguments>
  decltype(auto) operator()(Arguments&&... arguments) const try {
    detail_check_files();
    if constexpr (requires { module().find_method("forward"); }) {
      if constexpr (!requires { module().forward(std::forward<Arguments>(arguments)...); }) {
        return module().forward({std::forward<Arguments>(arguments)...});  // TorchScript takes them as one list.
      } else {
        return module().forward(std::forward<Arguments>(arguments)...);
      }
    } else {
      return module().forward(std::forward<Arguments>(arguments)...);
    }
  } catch (c10::Error& error) {
    detail::add_ways_out(error, world());
    throw;
  }

  /// For an ExportedModel's inputs by name.
  decltype(auto) operator()(std::initializer_list<TensorTree::Field> inputs) const {
    return (*this)(TensorTree(inputs));
  }
};

template <class Build>
  requires(!ModuleLike<Build> && std::invocable<Build&>)
DataParallel(const World&, Build, const DataParallelOptions& = {}) -> DataParallel<std::invoke_result_t<Build&>>;

/// While it lives, these parameters are whole on this rank even if they are sharded. That is for code that reads their
/// memory itself, as `data_ptr` and `torch::save` do, or that would gather them again and again. It is no collective.
class GatheredParameters {
 public:
  explicit GatheredParameters(const std::vector<at::Tensor>& parameters);

 private:
  std::shared_ptr<void> held_;
};

}  // namespace lockstep
