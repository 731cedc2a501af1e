#include <lockstep/distributed/parallel/gradient_norm.h>

#include <map>

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>

#include <lockstep/distributed/backends/tensor_collectives.h>
#include <lockstep/distributed/optim/update_kernels.h>

namespace lockstep::detail {

Figure sum_squared_gradients(const World& world, const Buckets& memory, const std::function<bool(size_t)>& counts) {
  double squares = 0;
  std::map<at::ScalarType, std::vector<at::Tensor>> parts_by_type;  // One kernel serves a list of one type.
  for (size_t index = 0; index < memory.slots.size(); ++index) {
    const Slot& slot = memory.slots[index];
    const at::Tensor& gradients = memory.buckets[slot.bucket].gradients;
    if (slot.owned_length == 0 || !counts(index)) continue;
    if (memory.generic) {
      parts_by_type[gradients.scalar_type()].push_back(slot.owned_part_of(gradients));
    } else {
      squares += sum_of_squares(buffer_of(gradients).slice(slot.owned_start, slot.owned_length));
    }
  }
  const World labelled = world.labelled("the gradient's norm");
  if (!memory.generic) return labelled.all_reduce(squares);

  const at::Tensor total = Figure(0).tensor(world.device());
  for (const auto& [type, parts] : parts_by_type) {
    total.add_(at::stack(at::_foreach_norm(parts, 2, at::kDouble)).square().sum());
  }
  labelled.all_reduce(total);
  return Figure::pending(total);
}

}  // namespace lockstep::detail
