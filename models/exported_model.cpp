#include <lockstep/models/exported_model.h>

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include <torch/nn/module.h>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/formats/mapped_weights.h>
#include <lockstep/models/exported/model_file.h>
#include <lockstep/models/exported/modes.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep {

using detail::fail;
using detail::exported::HeldInput;
using detail::exported::LossCounts;
using detail::exported::ModelFile;
using detail::exported::Program;

namespace {

TensorInfo info_of(std::string name, const detail::exported::TensorMeta& meta) {
  TensorInfo info{std::move(name), meta.type};
  for (const detail::exported::Size& size : meta.sizes) {
    info.example_sizes.push_back(size.example.value_or(-1));
    info.sizes.push_back(size.is_fixed ? info.example_sizes.back() : -1);
  }
  return info;
}

}  // namespace

/// A tree of empty modules gives each tensor its dotted name.
class ExportedModel::Root final : public torch::nn::Module, public detail::BatchNormHook {
 public:
  Root(const std::filesystem::path& path, const ExportedModelOptions& options)
      : Module("lockstep::ExportedModel"),
        title_("the model " + quote(path.string())),
        file_(detail::exported::read_model_file(path, options, /*with_values=*/true)) {
    if (!file_.problems.empty()) fail("cannot load ", title_, ":\n  ", detail::join(file_.problems, "\n  "));
    try {
      for (const HeldInput& held : file_.training.held) add(held);
      for (const HeldInput& held : file_.unused) add(held);
    } catch (const c10::Error& error) {
      fail("cannot load ", title_, ": ", printable(error.msg()));
    }
  }

  [[nodiscard]] const Program& program(bool training) const { return training ? file_.training : file_.evaluation; }
  [[nodiscard]] const Program& program() const { return program(is_training()); }
  [[nodiscard]] const std::vector<std::string>& non_persistent() const { return non_persistent_; }

  Result run(const TensorTree& inputs, LossCounts step, bool only_loss) const {
    const bool is_whole =
        std::ranges::all_of(parts_, [&](const auto& it) { return it.second->is_training() == is_training(); });
    if (!is_whole)
      fail(title_, " has one mode for all its parts. To keep batch norms in evaluation, load it as Frozen");
    if (is_training() && c10::GradMode::is_enabled()) check_may_train();
    const Program& chosen = program();
    const auto counts = std::make_shared<LossCounts>(std::move(step));
    const std::vector<at::Tensor> outputs = naming_model([&] {
      return run_program(chosen, flatten(chosen.parameters, inputs), device_, batch_norm_, shared_from_this(), counts,
                         only_loss);
    });
    if (detail::is_anything_mapped()) {
      detail::MappedFiles files;
      for (const HeldInput& held : chosen.held) files.add(held.tensor);
      files.check();
    }
    Result result;
    if (!only_loss || !chosen.loss) result.outputs = unflatten(chosen.results, outputs);
    if (chosen.loss) result.loss = outputs[*chosen.loss];
    if (chosen.loss_rule.weight_output) result.loss_weight = outputs[*chosen.loss_rule.weight_output];
    if (!counts->noted.empty()) result.loss_weight = counts->noted.front();
    return result;
  }

  [[nodiscard]] std::vector<at::Tensor> count(const TensorTree& inputs) const {
    return naming_model([&] { return count_for_loss(program(), flatten(program().parameters, inputs), device_); });
  }

  [[nodiscard]] std::string loss_refusal(bool training) const {
    const std::string& obstacle = program(training).loss_rule.obstacle;
    if (obstacle.empty()) return "";
    return detail::concat(
        "the own loss of ", title_,
        " would depend on how a batch is divided among ranks, pieces or accumulated batches: ", obstacle,
        ". If it is a mean, return what it is the mean of as the output 'loss_weight'. To average the shares' ",
        "losses by their rows all the same, set ExportedModelOptions::loss_counts_by_rows");
  }

  void check_mode(bool training) const {
    if (training || file_.evaluation_obstacle.empty()) return;
    fail(title_, " cannot be put in eval() mode: its one graph ", file_.evaluation_obstacle,
         ". Export both graphs with lockstep_export.export");
  }

  void check_rows(int64_t rows, bool training) const {
    naming_model([&] {
      const detail::exported::Sizes sizes = program(training).check.check_rows(rows);
      if (!batch_norm_) check_batch_norm_sizes(program(training).graph, sizes);
      if (rows == 0) rehearse_without_rows(program(training));
    });
  }

  void pretty_print(std::ostream& stream) const override {
    stream << "lockstep::ExportedModel(" << file_.digest << ')';
  }

  void train(bool on) override {
    check_mode(on);
    Module::train(on);
  }

  void to(at::Device device, bool non_blocking) override {
    const c10::NoGradGuard no_grad;
    for (const auto* tensors : {&file_.training.held, &file_.evaluation.held, &file_.unused}) {
      for (const HeldInput& held : *tensors) {
        if (!held.stays_on_cpu) held.tensor.set_data(held.tensor.to(device, non_blocking));
      }
    }
    device_ = device;
  }

  void to(at::ScalarType type, bool /*non_blocking*/) override {
    for (const at::Tensor& parameter : parameters()) {
      if (!parameter.is_floating_point() || parameter.scalar_type() == type) continue;
      fail(title_, " cannot be converted to ", detail::type_name(type),
           ", since its graph names types. Convert it before the export, or use autocast");
    }
  }

  void to(at::Device device, at::ScalarType type, bool non_blocking) override {
    to(type, non_blocking);
    to(device, non_blocking);
  }

  [[nodiscard]] bool wants_synchronized_batch_norm() const override { return file_.has_synchronized_batch_norm; }
  void set_batch_norm(detail::BatchNormFunction function) override { batch_norm_ = std::move(function); }

 private:
  void check_may_train() const {
    const auto is_trained = [](const HeldInput& held) { return held.tensor.requires_grad(); };
    if (!file_.part_in_evaluation.empty() && std::ranges::any_of(file_.training.held, is_trained)) {
      fail(title_, " cannot be trained: ", file_.part_in_evaluation, " was exported in eval() mode. Export it with ",
           "lockstep_export.export, whose keep_in_eval names the parts that should stay so. To only run it, call "
           "eval()");
    }
    if (has_cautioned_.exchange(true)) return;
    for (const std::string& caution : file_.cautions) detail::warn_for_all_ranks(title_ + ": " + caution);
  }

  Module& part_at(const std::string& path) {
    if (path.empty()) return *this;
    if (const auto known = parts_.find(path); known != parts_.end()) return *known->second;
    const size_t dot = path.rfind('.');
    Module& parent = part_at(dot == std::string::npos ? "" : path.substr(0, dot));
    return *(parts_[path] = parent.register_module(path.substr(dot + 1), std::make_shared<Module>()));
  }

  void add(const HeldInput& held) {
    const bool is_saved = held.kind == HeldInput::Kind::Parameter || held.kind == HeldInput::Kind::Buffer;
    if (!is_saved && !held.is_written) return;
    if (!is_saved) non_persistent_.push_back(held.name);
    const size_t dot = held.name.rfind('.');
    Module& owner = part_at(dot == std::string::npos ? "" : held.name.substr(0, dot));
    if (held.kind == HeldInput::Kind::Parameter) {
      owner.register_parameter(held.name.substr(dot + 1), held.tensor, held.tensor.requires_grad());
    } else {
      owner.register_buffer(held.name.substr(dot + 1), held.tensor);
    }
  }

  template <class Work>
  std::invoke_result_t<Work> naming_model(const Work& work) const try {
    return work();
  } catch (const Error& error) {
    if (typeid(error) != typeid(Error)) throw;  // A job's failure, from within a synchronised batch norm.
    fail("cannot run ", title_, ": ", error.what());
  }

  /// Nothing in a graph says whether it can run on no rows, and finding out costs almost nothing.
  void rehearse_without_rows(Program copy) const try {
    const c10::NoGradGuard no_grad;
    for (HeldInput& held : copy.held) {
      if (held.is_written) held.tensor = held.tensor.clone();
    }
    run_program(copy, copy.check.zeros(0, device_), device_,
                [](const at::Tensor& input, const auto&...) { return input; });
  } catch (const c10::Error&) {
    fail("with synchronised batch norms every rank runs it, and a share of no rows fails: ", detail::message_of(),
         "\nChoose a batch size and drop_last that leave each rank a row");
  }

  std::string title_;
  ModelFile file_;
  std::map<std::string, std::shared_ptr<Module>> parts_;
  std::vector<std::string> non_persistent_;
  at::Device device_ = at::kCPU;
  detail::BatchNormFunction batch_norm_;
  mutable std::atomic<bool> has_cautioned_ = false;
};

ExportedModel::ExportedModel(const std::filesystem::path& path, const ExportedModelOptions& options)
    : root_(std::make_shared<Root>(path, options)) {}

ExportedModel::Result ExportedModel::run(const TensorTree& inputs) const {
  return root_->run(inputs, {}, gives_only_loss_);
}

bool ExportedModel::returns_loss() const {
  return root_->program().loss.has_value();
}

ExportedModel ExportedModel::only_loss() const {
  if (!returns_loss()) fail("only_loss() needs a model that returns its own loss. Export it with its labels");
  ExportedModel same = *this;
  same.gives_only_loss_ = true;
  return same;
}

std::vector<TensorInfo> ExportedModel::inputs() const {
  std::vector<TensorInfo> infos;
  for (const detail::exported::UserInput& input : root_->program().check.inputs())
    infos.push_back(input.is_integer ? TensorInfo{input.path, at::kLong} : info_of(input.path, input.meta));
  return infos;
}

std::vector<TensorInfo> ExportedModel::outputs() const {
  std::vector<TensorInfo> infos;
  for (const auto& [path, meta] : tensor_outputs(root_->program())) infos.push_back(info_of(path, meta));
  return infos;
}

std::vector<NamedTensor> ExportedModel::named_parameters() const {
  return detail::to_named_tensors(root_->named_parameters());
}

std::vector<at::Tensor> ExportedModel::parameters() const {
  std::unordered_set<detail::TensorId> seen;
  std::vector<at::Tensor> distinct;
  for (const at::Tensor& parameter : root_->parameters()) {
    if (seen.insert(detail::id_of(parameter)).second) distinct.push_back(parameter);
  }
  return distinct;
}

std::vector<NamedTensor> ExportedModel::named_buffers() const {
  return detail::to_named_tensors(root_->named_buffers());
}

std::vector<std::string> ExportedModel::non_persistent_buffers() const {
  return root_->non_persistent();
}

void ExportedModel::train(bool on) const {
  root_->train(on);
}

bool ExportedModel::is_training() const {
  return root_->is_training();
}

void ExportedModel::to(at::Device device) const {
  root_->to(device, /*non_blocking=*/false);
}

std::shared_ptr<torch::nn::Module> ExportedModel::torch_module() const {
  return root_;
}

void ExportedModel::detail_check_rows(int64_t rows, bool training) const {
  root_->check_rows(rows, training);
}

void ExportedModel::detail_check_mode(bool training) const {
  root_->check_mode(training);
}

TensorTree ExportedModel::detail_with_targets(TensorTree arguments, const at::Tensor& targets) const {
  if (!returns_loss() || !targets.defined()) return arguments;
  return with_targets(root_->program().parameters, std::move(arguments), targets);
}

std::string ExportedModel::detail_loss_refusal(bool training) const {
  return root_->loss_refusal(training);
}

int64_t ExportedModel::detail_count_size(bool training) const {
  return root_->program(training).loss_rule.counts;
}

std::vector<at::Tensor> ExportedModel::detail_counts(const TensorTree& inputs) const {
  return root_->count(inputs);
}

ExportedModel::Result ExportedModel::detail_run_share(const TensorTree& inputs, at::Tensor totals,
                                                      at::Tensor scale) const {
  return root_->run(inputs, {std::move(totals), std::move(scale)}, gives_only_loss_);
}

detail::BatchNormHook& ExportedModel::detail_batch_norm_hook() const {
  return *root_;
}

}  // namespace lockstep
