#include <lockstep/distributed/gpu/nccl_collectives.h>

#include <limits>

#include <ATen/ops/from_blob.h>

namespace lockstep::detail {
namespace {

/// A contiguous tensor's elements, without owning them. A Work owns its outputs, and is kept until the GPU has done it,
/// so a host that runs ahead would otherwise fill the memory with all that it has queued.
at::Tensor borrowed(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), {tensor.numel()}, [](void* /*data*/) {}, tensor.options(), tensor.device());
}

/// What is only copied travels as bytes, since NCCL lacks several of LibTorch's types.
at::Tensor borrowed_bytes(const at::Tensor& tensor) {
  return borrowed(tensor).view(at::kByte);
}

bool is_even(const Partition& parts) {
  return parts.longest() * parts.parts() == parts.total();
}

c10d::ReduceOp::RedOpType nccl_op(ReduceOp op, at::ScalarType type) {
  using Op = c10d::ReduceOp;
  if (type == at::kBool) return op == ReduceOp::Sum || op == ReduceOp::Max ? Op::MAX : Op::MIN;
  return std::array{Op::SUM, Op::AVG, Op::MIN, Op::MAX, Op::PRODUCT}.at(static_cast<size_t>(op));
}

/// Whether NCCL's own reduction gives what World promises. It has no int16, and its minimum and maximum pass over NaN.
bool is_native(ReduceOp op, at::ScalarType type) {
  return type != at::kShort && !(at::isFloatingType(type) && (op == ReduceOp::Min || op == ReduceOp::Max));
}

class NcclCollectives final : public TensorCollectives {
 public:
  NcclCollectives(c10::intrusive_ptr<c10d::Backend> communicator, std::function<void(const Work&)> watch)
      : nccl_(std::move(communicator)), watch_(std::move(watch)), rank_(nccl_->getRank()) {}

  void all_reduce(const at::Tensor& tensor, Reduction reduction) override {
    const at::Tensor flat = flat_view(tensor);
    if (is_native(reduction.op, flat.scalar_type())) {
      native_all_reduce(flat, reduction.op);
    } else if (flat.is_floating_point()) {
      const at::Tensor is_nan = flat.isnan();
      native_all_reduce(flat, reduction.op);
      native_all_reduce(is_nan, ReduceOp::Max);
      flat.masked_fill_(is_nan, std::numeric_limits<double>::quiet_NaN());
    } else {
      const at::Tensor wide = flat.to(at::kInt);
      native_all_reduce(wide, reduction.op);
      flat.copy_(wide);
    }
  }

  void reduce(const at::Tensor& tensor, Reduction reduction, int root) override {
    if (tensor.numel() == 0 || !is_native(reduction.op, tensor.scalar_type())) return all_reduce(tensor, reduction);
    std::vector tensors{borrowed(tensor)};
    follow(nccl_->reduce(tensors, {.reduceOp = nccl_op(reduction.op, tensor.scalar_type()), .rootRank = root}));
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    if (tensor.numel() == 0) return;
    std::vector tensors{borrowed_bytes(tensor)};
    follow(nccl_->broadcast(tensors, {.rootRank = root}));
  }

  void reduce_scatter(const at::Tensor& whole, const Partition& parts, Reduction reduction) override {
    if (whole.numel() == 0 || !is_even(parts) || !is_native(reduction.op, whole.scalar_type())) {
      return all_reduce(whole, reduction);
    }
    at::Tensor input = borrowed(whole);
    at::Tensor output = part_of(input, parts, rank_);  // NCCL works in place if this is exactly the rank's own part.
    follow(nccl_->_reduce_scatter_base(output, input, {.reduceOp = nccl_op(reduction.op, whole.scalar_type())}));
  }

  void all_gather(const at::Tensor& whole, const Partition& parts) override {
    if (parts.total() == 0) return;
    const at::Tensor rows = rows_for(whole, parts);
    if (!is_even(parts)) rows[rank_].narrow(0, 0, parts.length(rank_)).copy_(part_of(whole, parts, rank_));
    at::Tensor output = borrowed_bytes(rows);
    at::Tensor input = borrowed_bytes(rows[rank_]);
    follow(nccl_->_allgather_base(output, input));
    unpack(rows, whole, parts);
  }

  void gather(const at::Tensor& own, const at::Tensor& whole, const Partition& parts, int root) override {
    if (parts.total() == 0) return;
    const at::Tensor padded = own.numel() == parts.longest() ? own : own.new_empty({parts.longest()});
    if (!padded.is_same(own)) padded.narrow(0, 0, own.numel()).copy_(flat_view(own));
    const at::Tensor rows = rank_ == root ? rows_for(whole, parts) : at::Tensor();
    std::vector inputs{borrowed_bytes(padded)};
    auto outputs = list_on_root(rows);
    follow(nccl_->gather(outputs, inputs, {.rootRank = root}));
    if (rank_ == root) unpack(rows, whole, parts);
  }

  void scatter(const at::Tensor& own, const at::Tensor& whole, const Partition& parts, int root) override {
    if (parts.total() == 0) return;
    std::vector outputs{borrowed_bytes(own)};
    const at::Tensor rows = rank_ == root ? rows_for(whole, parts) : at::Tensor();
    auto inputs = list_on_root(rows);
    follow(nccl_->scatter(outputs, inputs, {.rootRank = root}));
  }

 private:
  /// `wait` makes the current stream wait for NCCL's own, and returns at once. The tensors must live until then, and
  /// may be freed right after.
  void follow(const Work& work) const {
    watch_(work);
    work->wait();
  }

  void native_all_reduce(const at::Tensor& flat, ReduceOp op) const {
    if (flat.numel() == 0) return;
    std::vector tensors{borrowed(flat)};
    follow(nccl_->allreduce(tensors, {.reduceOp = nccl_op(op, flat.scalar_type())}));
  }

  /// NCCL needs equal parts. These are `whole`'s own if they are equal, and otherwise new ones of the longest's length.
  static at::Tensor rows_for(const at::Tensor& whole, const Partition& parts) {
    const std::array<int64_t, 2> shape{parts.parts(), parts.longest()};
    return is_even(parts) ? flat_view(whole).view(shape) : whole.new_empty(shape);
  }

  static void unpack(const at::Tensor& rows, const at::Tensor& whole, const Partition& parts) {
    for (int part = 0; !is_even(parts) && part < parts.parts(); ++part) {
      part_of(whole, parts, part).copy_(rows[part].narrow(0, 0, parts.length(part)));
    }
  }

  /// The root passes one list, of a tensor for each rank, and the others pass none.
  static std::vector<std::vector<at::Tensor>> list_on_root(const at::Tensor& rows) {
    if (!rows.defined()) return {};
    return {borrowed_bytes(rows).view({rows.size(0), -1}).unbind()};
  }

  c10::intrusive_ptr<c10d::Backend> nccl_;
  std::function<void(const Work&)> watch_;
  int rank_;
};

class LoneCollectives final : public TensorCollectives {
 public:
  explicit LoneCollectives(std::function<void()> watch) : watch_(std::move(watch)) {}

  void all_reduce(const at::Tensor& /*tensor*/, Reduction /*reduction*/) override { watch_(); }
  void reduce(const at::Tensor& /*tensor*/, Reduction /*reduction*/, int /*root*/) override { watch_(); }
  void broadcast(const at::Tensor& /*tensor*/, int /*root*/) override { watch_(); }
  void all_gather(const at::Tensor& /*whole*/, const Partition& /*parts*/) override { watch_(); }

  void reduce_scatter(const at::Tensor& /*whole*/, const Partition& /*parts*/, Reduction /*reduction*/) override {
    watch_();
  }

  void gather(const at::Tensor& own, const at::Tensor& whole, const Partition& /*parts*/, int /*root*/) override {
    flat_view(whole).copy_(flat_view(own));
    watch_();
  }

  void scatter(const at::Tensor& own, const at::Tensor& whole, const Partition& /*parts*/, int /*root*/) override {
    flat_view(own).copy_(flat_view(whole));
    watch_();
  }

 private:
  std::function<void()> watch_;
};

}  // namespace

std::unique_ptr<TensorCollectives> make_lone_collectives(std::function<void()> watch) {
  return std::make_unique<LoneCollectives>(std::move(watch));
}

std::unique_ptr<TensorCollectives> make_nccl_collectives(c10::intrusive_ptr<c10d::Backend> communicator,
                                                         std::function<void(const Work&)> watch) {
  return std::make_unique<NcclCollectives>(std::move(communicator), std::move(watch));
}

}  // namespace lockstep::detail
