#include <lockstep/distributed/differentiable.h>

#include <ATen/ops/cat.h>
#include <torch/csrc/autograd/custom_function.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/parallel/autograd_collectives.h>

namespace lockstep {
namespace {

struct OwnRows : torch::CustomClassHolder {
  explicit OwnRows(World ranks) : world(std::move(ranks)) {}

  World world;
  int64_t first = 0;
  int64_t count = 0;
};

struct GatherRows : torch::autograd::Function<GatherRows> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows,
                            const c10::intrusive_ptr<OwnRows>& own) {
    const std::vector<at::Tensor> parts = own->world.all_gather(rows);
    for (int rank = 0; rank < own->world.rank(); ++rank) own->first += parts[rank].size(0);
    own->count = rows.size(0);
    context->saved_data["own"] = c10::IValue::make_capsule(own);
    return at::cat(parts);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& upstream) {
    if (c10::GradMode::is_enabled()) detail::fail("differentiable_all_gather has no second derivative");
    const auto& own = static_cast<const OwnRows&>(*context->saved_data["own"].toCapsule());
    return {detail::sum_gradients(own.world, upstream[0]).narrow(0, own.first, own.count), {}};
  }
};

}  // namespace

at::Tensor differentiable_all_gather(const World& world, const at::Tensor& rows) {
  if (!rows.defined() || rows.dim() == 0) {
    detail::fail("differentiable_all_gather needs a tensor with rows, but got ", detail::describe(rows));
  }
  return GatherRows::apply(rows, c10::make_intrusive<OwnRows>(world.labelled("differentiable_all_gather")));
}

}  // namespace lockstep
