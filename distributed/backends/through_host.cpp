#include <ATen/ops/empty.h>

#include <lockstep/distributed/backends/tensor_collectives.h>

namespace lockstep::detail {
namespace {

/// Host memory for a tensor: its own, or else room for a copy.
class Staged {
 public:
  explicit Staged(const at::Tensor& tensor)
      : tensor_(tensor), host_(tensor.is_cpu() ? tensor : at::empty({tensor.numel()}, tensor.scalar_type())) {}

  [[nodiscard]] Buffer buffer() const { return buffer_of(host_); }

  void download() const { download(0, tensor_.numel()); }
  void download(int64_t first, int64_t count) const { copy(host_, tensor_, first, count); }
  void upload() const { upload(0, tensor_.numel()); }
  void upload(int64_t first, int64_t count) const { copy(tensor_, host_, first, count); }

 private:
  void copy(const at::Tensor& to, const at::Tensor& from, int64_t first, int64_t count) const {
    if (!tensor_.is_cpu()) flat_view(to).narrow(0, first, count).copy_(flat_view(from).narrow(0, first, count));
  }

  const at::Tensor& tensor_;
  at::Tensor host_;
};

class ThroughHost final : public TensorCollectives {
 public:
  explicit ThroughHost(Collectives& host) : host_(host), rank_(host.rank()), is_alone_(host.size() == 1) {}

  void all_reduce(const at::Tensor& tensor, Reduction reduction) override {
    if (is_alone_) return;
    const Staged staged(tensor);
    staged.download();
    host_.all_reduce(staged.buffer(), reduction);
    staged.upload();
  }

  void reduce(const at::Tensor& tensor, Reduction reduction, int root) override {
    if (is_alone_) return;
    const Staged staged(tensor);
    staged.download();
    host_.reduce(staged.buffer(), reduction, root);
    if (rank_ == root) staged.upload();
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    if (is_alone_) return;
    const Staged staged(tensor);
    if (rank_ == root) staged.download();
    host_.broadcast(staged.buffer(), root);
    if (rank_ != root) staged.upload();
  }

  void reduce_scatter(const at::Tensor& whole, const Partition& parts, Reduction reduction) override {
    if (is_alone_) return;
    const Staged staged(whole);
    staged.download();
    host_.reduce_scatter(staged.buffer(), parts, reduction);
    staged.upload(parts.start(rank_), parts.length(rank_));
  }

  void all_gather(const at::Tensor& whole, const Partition& parts) override {
    if (is_alone_) return;
    const Staged staged(whole);
    staged.download(parts.start(rank_), parts.length(rank_));
    host_.all_gather(staged.buffer(), parts);
    staged.upload();
  }

  void gather(const at::Tensor& own, const at::Tensor& whole, const Partition& parts, int root) override {
    const Staged staged_own(own);
    const Staged staged_whole(whole);
    staged_own.download();
    host_.gather(staged_own.buffer(), staged_whole.buffer(), parts, root);
    staged_whole.upload();
  }

  void scatter(const at::Tensor& own, const at::Tensor& whole, const Partition& parts, int root) override {
    const Staged staged_own(own);
    const Staged staged_whole(whole);
    staged_whole.download();
    host_.scatter(staged_own.buffer(), staged_whole.buffer(), parts, root);
    staged_own.upload();
  }

 private:
  Collectives& host_;
  int rank_;
  bool is_alone_;
};

}  // namespace

std::unique_ptr<TensorCollectives> through_host(Collectives& host) {
  return std::make_unique<ThroughHost>(host);
}

}  // namespace lockstep::detail
