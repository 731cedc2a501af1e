#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <lockstep/core/batch_norm_hook.h>
#include <lockstep/core/module.h>

namespace torch::nn {
class Module;
}

namespace lockstep {
class ExportedModel;
}

namespace lockstep::detail {

/// A base of the modules that call collectives.
struct CollectiveModule {
  virtual ~CollectiveModule() = default;
};

/// A module of any kind, as DataParallel needs it.
class ModuleAccess {
 public:
  virtual ~ModuleAccess() = default;
  [[nodiscard]] virtual std::vector<NamedTensor> parameters() const = 0;
  [[nodiscard]] virtual std::vector<NamedTensor> buffers() const = 0;
  [[nodiscard]] virtual std::vector<std::string> non_persistent_buffers() const = 0;
  [[nodiscard]] virtual bool is_training() const = 0;
  virtual void train(bool on) = 0;
  virtual void move_to(at::Device device) = 0;
  [[nodiscard]] virtual bool holds_collectives() = 0;

  /// Whether each of its calls checks the files from which its weights are mapped.
  [[nodiscard]] virtual bool checks_own_files() const = 0;

  /// Null for TorchScript.
  [[nodiscard]] virtual const torch::nn::Module* torch_module() const = 0;

  /// Those of the module and its submodules that want their batch norms synchronised.
  [[nodiscard]] virtual std::vector<BatchNormHook*> batch_norm_hooks() = 0;

  /// A letter for the module and each submodule, parents first: 't' for training, 'e' for evaluation.
  [[nodiscard]] virtual std::string modes() = 0;
  virtual void set_modes(std::string_view letters) = 0;
};

template <ModuleLike Holder>
class HeldModule final : public ModuleAccess {
 public:
  explicit HeldModule(Holder holder) : holder_(std::move(holder)) {}

  auto& get() { return dereference(holder_); }
  [[nodiscard]] std::vector<NamedTensor> parameters() const override { return lockstep::named_parameters(holder_); }
  [[nodiscard]] std::vector<NamedTensor> buffers() const override { return lockstep::named_buffers(holder_); }
  [[nodiscard]] std::vector<std::string> non_persistent_buffers() const override {
    return detail::non_persistent_buffers(holder_);
  }
  [[nodiscard]] bool is_training() const override { return dereference(holder_).is_training(); }
  void train(bool on) override { get().train(on); }
  void move_to(at::Device device) override { get().to(device); }

  [[nodiscard]] const torch::nn::Module* torch_module() const override {
    [[maybe_unused]] const auto& module = dereference(holder_);
    if constexpr (std::is_convertible_v<decltype(&module), const torch::nn::Module*>) {
      return &module;
    } else if constexpr (requires { module.torch_module().get(); }) {
      return module.torch_module().get();
    } else {
      return nullptr;
    }
  }

  [[nodiscard]] bool checks_own_files() const override {
    return std::same_as<std::remove_cvref_t<decltype(dereference(holder_))>, ExportedModel>;
  }

  [[nodiscard]] bool holds_collectives() override {
    bool found = false;
    visit(&get(), [&]<class Module>([[maybe_unused]] Module& module) {
      if constexpr (std::is_polymorphic_v<Module>) found = found || dynamic_cast<const CollectiveModule*>(&module);
    });
    return found;
  }

  [[nodiscard]] std::vector<BatchNormHook*> batch_norm_hooks() override {
    std::vector<BatchNormHook*> hooks;
    visit(&get(), [&]<class Module>([[maybe_unused]] Module& module) {
      BatchNormHook* hook = nullptr;
      if constexpr (requires { module.detail_batch_norm_hook(); }) hook = &module.detail_batch_norm_hook();
      if constexpr (std::is_polymorphic_v<Module>) hook = dynamic_cast<BatchNormHook*>(&module);
      if (hook != nullptr && hook->wants_synchronized_batch_norm()) hooks.push_back(hook);
    });
    return hooks;
  }

  [[nodiscard]] std::string modes() override {
    std::string letters;
    visit(&get(), [&](auto& module) { letters += module.is_training() ? 't' : 'e'; });
    return letters;
  }

  void set_modes(std::string_view letters) override {
    size_t next = 0;
    visit(&get(), [&](auto& module) {
      if (next < letters.size()) module.train(letters[next++] == 't');
    });
  }

 private:
  template <class Handle, class Visitor>
  static void visit(Handle handle, const Visitor& visitor) {
    visitor(dereference(handle));
    if constexpr (requires { dereference(handle).children(); }) {
      for (const auto& child : dereference(handle).children()) visit(child, visitor);
    }
  }

  Holder holder_;
};

}  // namespace lockstep::detail
