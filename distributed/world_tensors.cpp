// World's collectives on tensors. Each has a plan, which checks the arguments at once and does the work later, on
// whichever thread its blocking or asynchronous form runs.

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/parallel/gradient_sum.h>

namespace lockstep {
namespace detail {
namespace {

Call call_on(const at::Tensor& tensor, const Call& call, bool any_length = false) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    fail(call.describe(), " needs a dense tensor, but got ", tensor.defined() ? tensor.toString() : "an undefined one");
  }
  return call.on(tensor.scalar_type(), {tensor.sizes().data(), tensor.sizes().size()}, any_length);
}

Call in_place_call_on(const at::Tensor& tensor, const Call& call) {
  const Call checked = call_on(tensor, call);
  if (tensor.numel() > 0 && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    fail(checked.describe(), " cannot write to an expanded tensor, whose elements share memory. Pass a clone");
  }
  return checked;
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

at::Tensor plain_copy(const at::Tensor& tensor) {
  return tensor.new_empty(tensor.sizes()).copy_(tensor.detach());
}

at::Tensor as_plain(const at::Tensor& tensor) {
  return is_plain(tensor) ? tensor : plain_copy(tensor);
}

/// Runs `change` on the tensor's elements in contiguous memory, through a copy if they do not lie so.
template <class Change>
void modify(const at::Tensor& tensor, const Change& change) {
  std::optional<c10::InferenceMode> mode;
  if (tensor.is_inference()) mode.emplace();
  const at::Tensor plain = as_plain(tensor);
  change(plain);
  if (!plain.is_same(tensor)) {
    tensor.detach().copy_(plain);
  } else if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

int64_t row_length(const at::Tensor& tensor) {
  return tensor.dim() == 0 ? 1 : c10::multiply_integers(tensor.sizes().slice(1));
}

std::vector<int64_t> shape_with_rows(const at::Tensor& tensor, int64_t rows) {
  std::vector<int64_t> shape = tensor.sizes().vec();
  if (!shape.empty()) shape[0] = rows;
  return shape;
}

auto plan_all_reduce(const World& world, const at::Tensor& tensor, ReduceOp op) {
  check_use_with_autograd(world, tensor, Operation::AllReduce);
  const Call checked = in_place_call_on(tensor, {.operation = Operation::AllReduce, .reduce_op = op});
  check_reduction(checked.type, op);
  const auto work = [tensor](Group& group, const Call& call) {
    modify(tensor, [&](const at::Tensor& plain) { all_reduce_tensor(group, call, plain); });
  };
  return Plan{checked, work, tensor.device()};
}

auto plan_reduce(const World& world, const at::Tensor& tensor, ReduceOp op, int root) {
  check_root(world, root);
  check_use_with_autograd(world, tensor, Operation::Reduce);
  const Call checked = in_place_call_on(tensor, {.operation = Operation::Reduce, .reduce_op = op, .root = root});
  check_reduction(checked.type, op);
  const auto work = [tensor](Group& group, const Call& call) {
    modify(group.rank() == call.root ? tensor : plain_copy(tensor), [&](const at::Tensor& plain) {
      group.checked_tensor_call(
          call, {}, [&](TensorCollectives& ranks) { ranks.reduce(plain, {call.reduce_op, group.size()}, call.root); });
    });
  };
  return Plan{checked, work, tensor.device()};
}

auto plan_reduce_scatter(const World& world, const at::Tensor& tensor, ReduceOp op) {
  check_use_with_autograd(world, tensor, Operation::ReduceScatter);
  const Call checked = call_on(tensor, {.operation = Operation::ReduceScatter, .reduce_op = op});
  check_reduction(checked.type, op);
  if (tensor.dim() == 0) fail(checked.describe(), " needs a tensor with rows to divide among the ranks");
  const auto work = [tensor, home = current_stream(tensor.device())](Group& group, const Call& call) {
    const Partition rows = Partition::even(tensor.size(0), group.size());
    const Partition parts = Partition::even(tensor.numel(), group.size(), std::max<int64_t>(row_length(tensor), 1));
    const at::Tensor whole = plain_copy(tensor);
    group.checked_tensor_call(call, {}, [&](TensorCollectives& ranks) {
      ranks.reduce_scatter(whole, parts, {call.reduce_op, group.size()});
    });
    at::Tensor own = whole.narrow(0, rows.start(group.rank()), rows.length(group.rank())).clone();
    note_use(own, home);
    return own;
  };
  return Plan{checked, work, tensor.device()};
}

auto plan_broadcast(const World& world, const at::Tensor& tensor, int root) {
  check_root(world, root);
  const Call checked = in_place_call_on(tensor, {.operation = Operation::Broadcast, .root = root});
  const auto work = [tensor](Group& group, const Call& call) {
    const auto transfer = [&](const at::Tensor& plain) {
      if (plain.is_cpu()) return group.broadcast(call, buffer_of(plain));
      group.checked_tensor_call(call, {}, [&](TensorCollectives& ranks) { ranks.broadcast(plain, call.root); });
    };
    if (group.rank() == call.root) {
      transfer(as_plain(tensor));
    } else {
      modify(tensor, transfer);
    }
  };
  return Plan{checked, work, tensor.device()};
}

std::vector<at::Tensor> collect(Group& group, const Call& call, const at::Tensor& tensor, c10::Stream home) {
  const at::Tensor own = as_plain(tensor);
  const bool to_all = call.operation == Operation::AllGather;
  const bool receives = to_all || group.rank() == call.root;
  int64_t own_rows = own.dim() == 0 ? 1 : own.size(0);
  std::vector<at::Tensor> tensors;
  group.checked_tensor_call(call, Buffer::of_bytes(&own_rows, sizeof(own_rows)), [&](TensorCollectives& ranks) {
    std::vector<int64_t> rows(group.size());
    for (int rank = 0; rank < group.size(); ++rank) rows[rank] = group.attached_value<int64_t>(rank);
    const Partition parts = Partition::of_lengths(rows, row_length(own));
    const at::Tensor whole = own.new_empty({receives ? parts.total() : 0});
    note_use(whole, home);
    if (to_all) {
      part_of(whole, parts, group.rank()).copy_(flat_view(own));
      ranks.all_gather(whole, parts);
    } else {
      ranks.gather(own, whole, parts, call.root);
    }
    for (int rank = 0; receives && rank < group.size(); ++rank) {
      tensors.push_back(part_of(whole, parts, rank).view(shape_with_rows(own, rows[rank])));
    }
  });
  return tensors;
}

auto plan_collect(const World& world, const at::Tensor& tensor, const Call& unchecked) {
  check_use_with_autograd(world, tensor, unchecked.operation);
  const Call checked = call_on(tensor, unchecked, true);
  const auto work = [tensor, home = current_stream(tensor.device())](Group& group, const Call& call) {
    return collect(group, call, tensor, home);
  };
  return Plan{checked, work, tensor.device()};
}

auto plan_all_gather(const World& world, const at::Tensor& tensor) {
  return plan_collect(world, tensor, {.operation = Operation::AllGather});
}

auto plan_gather(const World& world, const at::Tensor& tensor, int root) {
  check_root(world, root);
  return plan_collect(world, tensor, {.operation = Operation::Gather, .root = root});
}

auto plan_scatter(const World& world, const at::Tensor& output, const std::vector<at::Tensor>& inputs, int root) {
  check_root(world, root);
  const Call checked = in_place_call_on(output, {.operation = Operation::Scatter, .root = root});
  if (world.rank() == root) {
    if (std::ssize(inputs) != world.size())
      fail(checked.describe(), " needs ", world.size(), " inputs, but got ", inputs.size());
    for (const at::Tensor& input : inputs) {
      if (call_on(input, {.operation = Operation::Scatter, .root = root}) != checked) {
        fail(checked.describe(), " needs inputs of the output's shape and type, but got ", describe(input));
      }
      if (input.device() != output.device()) {
        fail(checked.describe(), " needs inputs on the output's ", output.device(), ", but one is on ", input.device());
      }
    }
  }
  const auto work = [output, inputs](Group& group, const Call& call) {
    const Partition parts = Partition::of_lengths(std::vector(group.size(), output.numel()));
    const at::Tensor whole = output.new_empty({group.rank() == call.root ? parts.total() : 0});
    for (int rank = 0; group.rank() == call.root && rank < group.size(); ++rank) {
      part_of(whole, parts, rank).view(output.sizes()).copy_(inputs[rank].detach());
    }
    modify(output, [&](const at::Tensor& own) {
      group.checked_tensor_call(call, {},
                                [&](TensorCollectives& ranks) { ranks.scatter(own, whole, parts, call.root); });
    });
  };
  return Plan{checked, work, output.device()};
}

}  // namespace
}  // namespace detail

using detail::Dispatch;

void World::all_reduce(const at::Tensor& tensor, ReduceOp op) const {
  Dispatch::run(*this, detail::plan_all_reduce(*this, tensor, op));
}

void World::reduce(const at::Tensor& tensor, ReduceOp op, int root) const {
  Dispatch::run(*this, detail::plan_reduce(*this, tensor, op, root));
}

at::Tensor World::reduce_scatter(const at::Tensor& tensor, ReduceOp op) const {
  return Dispatch::run(*this, detail::plan_reduce_scatter(*this, tensor, op));
}

void World::broadcast(const at::Tensor& tensor, int root) const {
  Dispatch::run(*this, detail::plan_broadcast(*this, tensor, root));
}

std::vector<at::Tensor> World::all_gather(const at::Tensor& tensor) const {
  return Dispatch::run(*this, detail::plan_all_gather(*this, tensor));
}

std::vector<at::Tensor> World::gather(const at::Tensor& tensor, int root) const {
  return Dispatch::run(*this, detail::plan_gather(*this, tensor, root));
}

void World::scatter(const at::Tensor& output, const std::vector<at::Tensor>& inputs, int root) const {
  Dispatch::run(*this, detail::plan_scatter(*this, output, inputs, root));
}

std::future<void> World::all_reduce_async(const at::Tensor& tensor, ReduceOp op) const {
  return Dispatch::submit(*this, detail::plan_all_reduce(*this, tensor, op));
}

std::future<void> World::reduce_async(const at::Tensor& tensor, ReduceOp op, int root) const {
  return Dispatch::submit(*this, detail::plan_reduce(*this, tensor, op, root));
}

std::future<at::Tensor> World::reduce_scatter_async(const at::Tensor& tensor, ReduceOp op) const {
  return Dispatch::submit(*this, detail::plan_reduce_scatter(*this, tensor, op));
}

std::future<void> World::broadcast_async(const at::Tensor& tensor, int root) const {
  return Dispatch::submit(*this, detail::plan_broadcast(*this, tensor, root));
}

std::future<std::vector<at::Tensor>> World::all_gather_async(const at::Tensor& tensor) const {
  return Dispatch::submit(*this, detail::plan_all_gather(*this, tensor));
}

std::future<std::vector<at::Tensor>> World::gather_async(const at::Tensor& tensor, int root) const {
  return Dispatch::submit(*this, detail::plan_gather(*this, tensor, root));
}

std::future<void> World::scatter_async(const at::Tensor& output, const std::vector<at::Tensor>& inputs,
                                       int root) const {
  return Dispatch::submit(*this, detail::plan_scatter(*this, output, inputs, root));
}

}  // namespace lockstep
