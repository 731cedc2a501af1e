// World's collectives on tensors. Each has a plan, which checks the arguments at once and does the work later, on
// whichever thread its blocking or asynchronous form runs.

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/parallel/autograd_collectives.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep {
namespace detail {
namespace {

Call call_on(const at::Tensor& tensor, const Call& call, bool any_length = false) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    fail(call.describe(), " needs a dense tensor, but got ", tensor.defined() ? tensor.toString() : "an undefined one");
  }
  if (deferred_storage_of(tensor) != nullptr)
    fail(call.describe(), " was given a sharded parameter. Pass a clone of it");
  await_arrival(tensor);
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
    mark_written(tensor);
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

auto plan_all_reduce(const at::Tensor& tensor, ReduceOp op) {
  check_use_with_autograd(tensor, Operation::AllReduce);
  const Call checked = in_place_call_on(tensor, {.operation = Operation::AllReduce, .reduce_op = op});
  check_reduction(checked.type, op);
  const auto work = [tensor](Group& group, const Call& call) {
    modify(tensor, [&](const at::Tensor& plain) { all_reduce_tensor(group, call, plain); });
  };
  return Plan{checked, work, tensor.device()};
}

auto plan_reduce(const World& world, const at::Tensor& tensor, ReduceOp op, int root) {
  check_root(world, root);
  check_use_with_autograd(tensor, Operation::Reduce);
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

auto plan_reduce_scatter(const at::Tensor& tensor, ReduceOp op) {
  check_use_with_autograd(tensor, Operation::ReduceScatter);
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

auto plan_collect(const at::Tensor& tensor, const Call& unchecked) {
  check_use_with_autograd(tensor, unchecked.operation);
  const Call checked = call_on(tensor, unchecked, true);
  const auto work = [tensor, home = current_stream(tensor.device())](Group& group, const Call& call) {
    return collect(group, call, tensor, home);
  };
  return Plan{checked, work, tensor.device()};
}

auto plan_all_gather(const at::Tensor& tensor) {
  return plan_collect(tensor, {.operation = Operation::AllGather});
}

auto plan_gather(const World& world, const at::Tensor& tensor, int root) {
  check_root(world, root);
  return plan_collect(tensor, {.operation = Operation::Gather, .root = root});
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

std::vector<at::Tensor> exchange_rows(Group& group, const Call& call, const std::vector<at::Tensor>& inputs,
                                      c10::Stream home) {
  const at::Tensor& like = inputs.front();
  std::vector<int64_t> rows_sent(inputs.size());
  std::ranges::transform(inputs, rows_sent.begin(),
                         [](const at::Tensor& it) { return it.dim() == 0 ? 1 : it.size(0); });
  const Partition by_receiver = Partition::of_lengths(rows_sent, row_length(like));
  const at::Tensor sent = like.new_empty({by_receiver.total()}, at::device(at::kCPU));
  for (int rank = 0; rank < group.size(); ++rank)
    part_of(sent, by_receiver, rank).view(inputs[rank].sizes()).copy_(inputs[rank].detach());

  struct Longest {
    int64_t elements;
    void take_in(const Longest& higher) { elements = std::max(elements, higher.elements); }
  } longest{by_receiver.longest()};
  std::vector<at::Tensor> outputs;
  group.checked_call(call, merging(longest), [&](Collectives& /*ranks*/) {
    std::vector<int64_t> rows(group.size());
    const auto as_buffer = [](std::vector<int64_t>& counts) {
      return Buffer{reinterpret_cast<std::byte*>(counts.data()), std::ssize(counts), at::kLong};
    };
    const Partition one_each = Partition::even(group.size(), group.size());
    group.network().all_to_all(as_buffer(rows_sent), one_each, as_buffer(rows), one_each, 1);
    const Partition by_sender = Partition::of_lengths(rows, row_length(like));
    const at::Tensor received = sent.new_empty({by_sender.total()});
    group.network().all_to_all(buffer_of(sent), by_receiver, buffer_of(received), by_sender, longest.elements);
    const at::Tensor whole = received.to(like.device());
    note_use(whole, home);
    for (int rank = 0; rank < group.size(); ++rank)
      outputs.push_back(part_of(whole, by_sender, rank).view(shape_with_rows(like, rows[rank])));
  });
  return outputs;
}

auto plan_all_to_all(const World& world, const std::vector<at::Tensor>& inputs) {
  if (std::ssize(inputs) != world.size()) fail("all_to_all() needs ", world.size(), " inputs, but got ", inputs.size());
  const Call checked = call_on(inputs.front(), {.operation = Operation::AllToAll}, true);
  for (const at::Tensor& input : inputs) {
    if (call_on(input, {.operation = Operation::AllToAll}, true) != checked ||
        input.device() != inputs.front().device()) {
      fail(checked.describe(), " needs inputs that differ only in their first dimension, but got ", describe(input),
           " on ", input.device());
    }
    check_use_with_autograd(input, Operation::AllToAll);
  }
  const c10::Device device = inputs.front().device();
  const auto work = [inputs, home = current_stream(device)](Group& group, const Call& call) {
    return exchange_rows(group, call, inputs, home);
  };
  return Plan{checked, work, device};
}

/// Either tensor may be absent.
void pass_tensors(const World& world, const at::Tensor* sent, int to, const at::Tensor* received, int from) {
  const auto call_with = [&](Operation operation, int peer) {
    check_root(world, peer);
    if (peer == world.rank() && (sent == nullptr || received == nullptr || to != from))
      fail("rank ", peer, " cannot send to itself or receive from itself, unless it does both in one send_receive()");
    return Call{.operation = operation, .root = peer};
  };
  std::optional<Group::Message> outgoing;
  at::Tensor on_host;
  if (sent != nullptr) {
    const Call call = call_on(*sent, call_with(Operation::Send, to));
    // The receive may write over what is being sent.
    const bool is_aliased = received != nullptr && received->defined() && have_one_storage(*received, *sent);
    on_host = (is_aliased ? plain_copy(*sent) : as_plain(*sent)).cpu();
    outgoing = {call, buffer_of(on_host)};
  }
  if (received == nullptr) return Dispatch::pass_messages(world, outgoing, std::nullopt);

  const Call call = in_place_call_on(*received, call_with(Operation::Receive, from));
  if (from == world.rank() && describe(on_host) != describe(*received))
    fail(call.describe(), " cannot take the ", describe(on_host), " that this rank sends to itself");
  modify(*received, [&](const at::Tensor& plain) {
    const at::Tensor landing = plain.is_cpu() ? plain : plain.new_empty(plain.sizes(), at::device(at::kCPU));
    if (from == world.rank()) {
      buffer_of(landing).copy_from(on_host.const_data_ptr());
    } else {
      Dispatch::pass_messages(world, outgoing, Group::Message{call, buffer_of(landing)});
    }
    if (!plain.is_cpu()) plain.detach().copy_(landing);
  });
}

}  // namespace
}  // namespace detail

using detail::Dispatch;

void World::all_reduce(const at::Tensor& tensor, ReduceOp op) const {
  Dispatch::run(*this, detail::plan_all_reduce(tensor, op));
}

void World::reduce(const at::Tensor& tensor, ReduceOp op, int root) const {
  Dispatch::run(*this, detail::plan_reduce(*this, tensor, op, root));
}

at::Tensor World::reduce_scatter(const at::Tensor& tensor, ReduceOp op) const {
  return Dispatch::run(*this, detail::plan_reduce_scatter(tensor, op));
}

void World::broadcast(const at::Tensor& tensor, int root) const {
  Dispatch::run(*this, detail::plan_broadcast(*this, tensor, root));
}

std::vector<at::Tensor> World::all_gather(const at::Tensor& tensor) const {
  return Dispatch::run(*this, detail::plan_all_gather(tensor));
}

std::vector<at::Tensor> World::gather(const at::Tensor& tensor, int root) const {
  return Dispatch::run(*this, detail::plan_gather(*this, tensor, root));
}

void World::scatter(const at::Tensor& output, const std::vector<at::Tensor>& inputs, int root) const {
  Dispatch::run(*this, detail::plan_scatter(*this, output, inputs, root));
}

std::vector<at::Tensor> World::all_to_all(const std::vector<at::Tensor>& inputs) const {
  return Dispatch::run(*this, detail::plan_all_to_all(*this, inputs));
}

void World::send(const at::Tensor& tensor, int to) const {
  detail::pass_tensors(*this, &tensor, to, nullptr, 0);
}

void World::receive(const at::Tensor& tensor, int from) const {
  detail::pass_tensors(*this, nullptr, 0, &tensor, from);
}

void World::send_receive(const at::Tensor& sent, int to, const at::Tensor& received, int from) const {
  detail::pass_tensors(*this, &sent, to, &received, from);
}

std::future<std::vector<at::Tensor>> World::all_to_all_async(const std::vector<at::Tensor>& inputs) const {
  return Dispatch::submit(*this, detail::plan_all_to_all(*this, inputs));
}

std::future<void> World::all_reduce_async(const at::Tensor& tensor, ReduceOp op) const {
  return Dispatch::submit(*this, detail::plan_all_reduce(tensor, op));
}

std::future<void> World::reduce_async(const at::Tensor& tensor, ReduceOp op, int root) const {
  return Dispatch::submit(*this, detail::plan_reduce(*this, tensor, op, root));
}

std::future<at::Tensor> World::reduce_scatter_async(const at::Tensor& tensor, ReduceOp op) const {
  return Dispatch::submit(*this, detail::plan_reduce_scatter(tensor, op));
}

std::future<void> World::broadcast_async(const at::Tensor& tensor, int root) const {
  return Dispatch::submit(*this, detail::plan_broadcast(*this, tensor, root));
}

std::future<std::vector<at::Tensor>> World::all_gather_async(const at::Tensor& tensor) const {
  return Dispatch::submit(*this, detail::plan_all_gather(tensor));
}

std::future<std::vector<at::Tensor>> World::gather_async(const at::Tensor& tensor, int root) const {
  return Dispatch::submit(*this, detail::plan_gather(*this, tensor, root));
}

std::future<void> World::scatter_async(const at::Tensor& output, const std::vector<at::Tensor>& inputs,
                                       int root) const {
  return Dispatch::submit(*this, detail::plan_scatter(*this, output, inputs, root));
}

}  // namespace lockstep
