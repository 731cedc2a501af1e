#include <lockstep/torch_internals/saved_tensor_hooks.h>

#include <mutex>
#include <typeinfo>

#include <torch/csrc/autograd/engine.h>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

using torch::autograd::Engine;

thread_local const SavedTensorHooks::Maker* hooks_maker = nullptr;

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
    return hooks_maker != nullptr ? (*hooks_maker)() : nullptr;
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

SavedTensorHooks::SavedTensorHooks(Maker make) : make_(std::move(make)), outer_(hooks_maker) {
  static std::once_flag once;
  std::call_once(once, install_hooked_engine);
  hooks_maker = &make_;
}

SavedTensorHooks::~SavedTensorHooks() {
  hooks_maker = outer_;
}

}  // namespace lockstep::detail
