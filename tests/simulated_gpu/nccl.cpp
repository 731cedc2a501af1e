// Collectives with ProcessGroupNCCL's rules and stream order. The data goes through the store, and ATen combines it.

#include <atomic>
#include <span>
#include <thread>

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <lockstep/core/environment.h>
#include <lockstep/core/text.h>
#include <lockstep/distributed/startup/store.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/parts.h"
#include "simulated_gpu/simulated_gpu.h"
#include "simulated_gpu/streams.h"

namespace lockstep::testing::simulated {
namespace {

using detail::concat;
using Tensors = std::vector<at::Tensor>;
using WorkHandle = c10::intrusive_ptr<c10d::Work>;

std::atomic<bool> breaks_next = false;
std::atomic<int64_t> bytes_written = 0;

/// As LibTorch's, it keeps its inputs from the allocator until it is waited for, and its outputs as long as it lives.
class Work final : public c10d::Work {
 public:
  Work(const Point& end, bool is_broken, Tensors inputs, Tensors outputs)
      : end_(end), is_broken_(is_broken), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {}

  bool isCompleted() override { return is_broken_ || looks_finished(end_); }

  [[nodiscard]] std::exception_ptr exception() const override {
    return is_broken_ ? std::make_exception_ptr(std::runtime_error("NCCL error: unhandled system error")) : nullptr;
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    make_wait(current_stream, end_);
    inputs_.clear();
    return true;
  }

 private:
  Point end_;
  bool is_broken_;
  Tensors inputs_;
  Tensors outputs_;
};

/// As in NCCL, the minimum and the maximum pass over NaN.
at::Tensor combined(const Tensors& tensors, const c10d::ReduceOp& op) {
  using Op = c10d::ReduceOp;
  at::Tensor result = tensors.front();
  for (const at::Tensor& next : std::span(tensors).subspan(1)) {
    if (op == Op::SUM || op == Op::AVG) result = result.add(next);
    if (op == Op::PRODUCT) result = result.mul(next);
    if (op == Op::MIN) result = result.fmin(next);
    if (op == Op::MAX) result = result.fmax(next);
  }
  return op == Op::AVG ? result.div(std::ssize(tensors)) : result;
}

class Communicator final : public c10d::Backend {
 public:
  Communicator(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : Backend(rank, size), store_(std::move(store)) {}

  ~Communicator() override {
    if (!has_ended_) report_fault("a communicator was neither shut down nor aborted");
  }

  void shutdown() override { has_ended_ = true; }

  void abort() override {
    has_ended_ = true;
    release_stuck_work();
  }

  WorkHandle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return finish({tensors.at(0)}, {combined(exchange(tensors.at(0)), options.reduceOp)});
  }

  WorkHandle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const at::Tensor result = combined(exchange(tensors.at(0)), options.reduceOp);
    return finish(tensors, rank_ == options.rootRank ? Tensors{result} : Tensors());
  }

  WorkHandle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const at::Tensor result = exchange(tensors.at(0)).at(options.rootRank);
    return finish(tensors, rank_ == options.rootRank ? Tensors() : Tensors{result});
  }

  WorkHandle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                  const c10d::ReduceScatterOptions& options) override {
    check_part(output, input);
    return finish({output}, {combined(exchange(input), options.reduceOp).view({size_, -1})[rank_]});
  }

  WorkHandle _allgather_base(at::Tensor& output, at::Tensor& input,
                             const c10d::AllgatherOptions& /*options*/) override {
    check_part(input, output);
    return finish({output}, {at::cat(exchange(input))});
  }

  WorkHandle gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const Tensors list = list_on_root(outputs, inputs.at(0), options.rootRank);
    return finish(list, exchange(inputs[0]));
  }

  WorkHandle scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    const Tensors list = list_on_root(inputs, outputs.at(0), options.rootRank);
    Tensors results;
    for (int rank = 0; rank < size_; ++rank) {
      results.push_back(exchange(list.empty() ? outputs[0] : list[rank]).at(options.rootRank));
    }
    return finish({outputs[0]}, {results[rank_]});
  }

 private:
  void check_part(const at::Tensor& part, const at::Tensor& whole) const {
    TORCH_CHECK(part.dtype() == whole.dtype() && part.numel() * size_ == whole.numel(), "the sizes do not match");
    const auto offset =
        static_cast<const char*>(part.const_data_ptr()) - static_cast<const char*>(whole.const_data_ptr());
    TORCH_CHECK(
        offset < 0 || std::cmp_greater_equal(offset, whole.nbytes()) || std::cmp_equal(offset, rank_ * part.nbytes()),
        "in place, but not on its own part");
  }

  [[nodiscard]] Tensors list_on_root(const std::vector<Tensors>& lists, const at::Tensor& like, int64_t root) const {
    TORCH_CHECK(lists.size() == (rank_ == root ? 1U : 0U), "only the root passes a list");
    if (lists.empty()) return {};
    TORCH_CHECK(std::ssize(lists[0]) == size_, "the list needs a tensor for each rank");
    for (const at::Tensor& tensor : lists[0]) TORCH_CHECK(tensor.sizes() == like.sizes(), "the sizes do not match");
    return lists[0];
  }

  /// Every rank's `input`, on the CPU. The communicator's own stream first waits for the caller's.
  Tensors exchange(const at::Tensor& input) {
    TORCH_CHECK(!has_ended_, "NCCL communicator was aborted");
    TORCH_CHECK(is_on_gpu(input) && input.is_contiguous() && input.scalar_type() != at::kShort,
                "NCCL cannot take this");
    make_wait(stream_, end_of(current_stream));
    begin_operation(stream_);
    inputs_.push_back(input);
    const at::Tensor own = access(input, stream_, false, "a collective");
    const auto* const bytes = static_cast<const uint8_t*>(own.const_data_ptr());
    store_->set(concat(++round_, '/', rank_), std::vector(bytes, bytes + own.nbytes()));

    Tensors all;
    for (int rank = 0; rank < size_; ++rank) {
      while (!store_->check({concat(round_, '/', rank)})) {
        TORCH_CHECK(!has_ended_, "NCCL communicator was aborted");
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
      std::vector<uint8_t> received = store_->get(concat(round_, '/', rank));
      TORCH_CHECK(received.size() == own.nbytes(), "the ranks' sizes differ");
      all.push_back(at::from_blob(received.data(), own.sizes(), own.scalar_type()).clone());
    }
    store_->deleteKey(concat(round_ - 1, '/', rank_));
    return all;
  }

  /// Writes the first of the `outputs` that have `results`.
  [[nodiscard]] WorkHandle finish(const Tensors& outputs, const Tensors& results) {
    for (size_t i = 0; i < std::min(outputs.size(), results.size()); ++i) {
      access(outputs[i], stream_, true, "a collective").copy_(results[i]);
      bytes_written += static_cast<int64_t>(outputs[i].nbytes());
    }
    const bool is_broken = breaks_next.exchange(false);
    if (is_broken) get_stuck(stream_);
    return c10::make_intrusive<Work>(end_of(stream_), is_broken, std::exchange(inputs_, {}), outputs);
  }

  c10::intrusive_ptr<c10d::Store> store_;
  size_t stream_ = new_stream();
  int64_t round_ = 0;
  Tensors inputs_;  ///< Of the call under way.
  std::atomic<bool> has_ended_ = false;
};

class Platform final : public detail::GpuPlatform {
 public:
  Platform(int gpus, std::optional<std::string> driver_problem)
      : gpus_(gpus), driver_problem_(std::move(driver_problem)) {}

  [[nodiscard]] std::string version() const override { return "simulated"; }
  [[nodiscard]] c10::DeviceType device_type() const override { return c10::kPrivateUse1; }
  [[nodiscard]] int device_count() const override { return gpus_; }
  [[nodiscard]] std::optional<std::string> driver_problem() const override { return driver_problem_; }
  [[nodiscard]] int numa_node(c10::DeviceIndex /*index*/) const override { return 0; }
  void set_variables() const override {}

  [[nodiscard]] std::string identity(c10::DeviceIndex index) const override {
    return concat("simulated ", detail::process_variable("LOCKSTEP_NODE").value_or(""), int{index},
                  detail::process_variable("NCCL_HOSTID").value_or(""));
  }

  [[nodiscard]] c10::intrusive_ptr<c10d::Backend> communicator(const detail::Store& store, int rank,
                                                               int size) const override {
    return c10::make_intrusive<Communicator>(store.keys, rank, size);
  }

 private:
  int gpus_;
  std::optional<std::string> driver_problem_;
};

}  // namespace

int64_t bytes_from_nccl() {
  return bytes_written;
}

void break_next_collective() {
  breaks_next = true;
}

std::shared_ptr<detail::GpuPlatform> make_platform(int gpus, std::optional<std::string> driver_problem) {
  return std::make_shared<Platform>(gpus, std::move(driver_problem));
}

}  // namespace lockstep::testing::simulated
