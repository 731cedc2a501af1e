#include <lockstep/torch_internals/saved_tensor_hooks.h>

#include <mutex>
#include <typeinfo>

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

using torch::autograd::Engine;

thread_local const SavedTensorHooks::Pack* current_pack = nullptr;

/// Autograd makes these for one tensor, and packs it at once.
class PackedTensor final : public torch::autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override { unpack_ = (*current_pack)(tensor); }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  SavedTensorHooks::Unpack unpack_;
};

/// Autograd asks its engine for such hooks, and only Python's has any.
class HookedEngine final : public Engine {
 public:
  /// Only the first engine of a process gets threads for the devices.
  torch::autograd::variable_list execute(const torch::autograd::edge_list& roots,
                                         const torch::autograd::variable_list& inputs, bool keep_graph,
                                         bool create_graph, bool accumulate_grad,
                                         const torch::autograd::edge_list& outputs) override {
    return get_base_engine().execute(roots, inputs, keep_graph, create_graph, accumulate_grad, outputs);
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return current_pack != nullptr ? std::make_unique<PackedTensor>() : nullptr;
  }
};

void install_hooked_engine() {
  const Engine& present = Engine::get_default_engine();
  if (typeid(present) != typeid(Engine))
    fail("recomputation cannot be used in a process where Python or another library has replaced autograd's engine");
  torch::autograd::set_default_engine_stub([]() -> Engine& {
    static HookedEngine engine;
    return engine;
  });
}

}  // namespace

SavedTensorHooks::SavedTensorHooks(Pack pack) : pack_(std::move(pack)), outer_(current_pack) {
  static std::once_flag once;
  std::call_once(once, install_hooked_engine);
  current_pack = &pack_;
}

SavedTensorHooks::~SavedTensorHooks() {
  current_pack = outer_;
}

}  // namespace lockstep::detail
