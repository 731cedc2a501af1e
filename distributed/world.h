#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/distributed/collectives/call.h>
#include <lockstep/distributed/job_error.h>
#include <lockstep/distributed/options.h>
#include <lockstep/distributed/scope.h>

namespace lockstep {

namespace detail {

class Job;
struct Dispatch;

template <class T>
concept Number = std::is_arithmetic_v<T>;

/// The type in which a number travels.
template <Number T>
using Wide = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;

}  // namespace detail

/// A group of ranks, and the collectives among them. Copies are cheap, and refer to the same group.
///
/// Every rank must call the same collectives in the same order, with the same shapes and types. Otherwise, or if a
/// rank dies, freezes or outlasts the timeout, the call throws JobError on all ranks. Tensors may have any strides and
/// may be empty. Collectives are not recorded by autograd. On a GPU they are ordered like any other work on the current
/// stream, and may return before they are done.
class World {
 public:
  /// Joins the job that the launcher describes, or makes a job of one rank if there is no launcher. It also sets up the
  /// process, as `ProcessSetup` says. The job ends, with a barrier, when the last copy is destroyed.
  /// Most programs get their World from `lockstep::run` instead.
  explicit World(const WorldOptions& options = {});

  /// A world of this process alone, for work that one rank does by itself. It changes nothing in the process, and
  /// computes where the process's latest job does.
  static World alone();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

  /// This rank's number among the group's ranks on its node, and how many those are.
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;

  [[nodiscard]] int node() const;
  [[nodiscard]] int node_count() const;

  /// Where this rank computes: its GPU, or the CPU.
  [[nodiscard]] at::Device device() const;

  /// Never Auto.
  [[nodiscard]] Backend backend() const;
  [[nodiscard]] bool uses_shared_memory() const;
  [[nodiscard]] bool is_rank_ordered() const;
  [[nodiscard]] const std::optional<ExactMode>& exact() const;
  [[nodiscard]] Seconds timeout() const;

  [[nodiscard]] uint64_t seed() const;

  /// Seeds again, as `WorldOptions::seed` did. Pass the same value on every rank.
  void set_seed(uint64_t seed) const;

  /// Whether this rank is one of `scope`.
  [[nodiscard]] bool in_scope(Scope scope) const;

  /// The same group, whose calls say in error messages what they are for. Ranks must agree on the label too. It is
  /// cut to 39 bytes.
  [[nodiscard]] World labelled(std::string_view label) const;

  void barrier() const;

  /// A zeroed tensor on this rank's device. A collective. On the CPUs of one node, `all_reduce` combines such tensors,
  /// or contiguous parts of them, where they lie, which is several times faster than copying them between the ranks.
  [[nodiscard]] at::Tensor allocate(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;

  /// In place. Mean needs floating point. For bool, Sum and Max mean "any", and Min and Product mean "all".
  void all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum) const;

  /// In place on `root`. The other ranks' tensors keep their values.
  void reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum, int root = 0) const;

  /// This rank's rows of the reduction, as `tensor_split(size())` divides them. `tensor` keeps its values.
  [[nodiscard]] at::Tensor reduce_scatter(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum) const;

  /// In place.
  void broadcast(const at::Tensor& tensor, int root = 0) const;

  /// Every rank's tensor, in rank order. They may differ in their first dimension.
  [[nodiscard]] std::vector<at::Tensor> all_gather(const at::Tensor& tensor) const;

  /// As `all_gather` on `root`, and empty elsewhere.
  [[nodiscard]] std::vector<at::Tensor> gather(const at::Tensor& tensor, int root = 0) const;

  /// Fills each rank's `output` with its one of `root`'s `inputs`, all of the output's shape. Other ranks pass none.
  void scatter(const at::Tensor& output, const std::vector<at::Tensor>& inputs, int root = 0) const;

  /// Gives each rank its one of `inputs`, and returns what each had for this one. They have one type and device, and
  /// may differ in their first dimension. Tensors on a GPU travel through the host's memory, which waits for them.
  [[nodiscard]] std::vector<at::Tensor> all_to_all(const std::vector<at::Tensor>& inputs) const;

  // Between two ranks, while the others need do nothing. A send waits for its receive, which is in place and has the
  // same shape and type. They too go through the host's memory.

  void send(const at::Tensor& tensor, int to) const;
  void receive(const at::Tensor& tensor, int from) const;

  /// Both at once, as ranks in a ring need, which would otherwise all wait in their sends. Nothing moves until both
  /// of the other ranks have made their calls.
  void send_receive(const at::Tensor& sent, int to, const at::Tensor& received, int from) const;

  // The asynchronous forms run on the communication thread, in the order of all calls. Leave their tensors alone until
  // `get()` has returned. It never waits past the timeout.

  [[nodiscard]] std::future<void> barrier_async() const;
  [[nodiscard]] std::future<void> all_reduce_async(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum) const;
  [[nodiscard]] std::future<void> reduce_async(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum,
                                               int root = 0) const;
  [[nodiscard]] std::future<at::Tensor> reduce_scatter_async(const at::Tensor& tensor,
                                                             ReduceOp op = ReduceOp::Sum) const;
  [[nodiscard]] std::future<void> broadcast_async(const at::Tensor& tensor, int root = 0) const;
  [[nodiscard]] std::future<std::vector<at::Tensor>> all_gather_async(const at::Tensor& tensor) const;
  [[nodiscard]] std::future<std::vector<at::Tensor>> gather_async(const at::Tensor& tensor, int root = 0) const;
  [[nodiscard]] std::future<void> scatter_async(const at::Tensor& output, const std::vector<at::Tensor>& inputs,
                                                int root = 0) const;
  [[nodiscard]] std::future<std::vector<at::Tensor>> all_to_all_async(const std::vector<at::Tensor>& inputs) const;

  // Numbers travel as int64 or double.

  template <detail::Number T>
  [[nodiscard]] T all_reduce(T value, ReduceOp op = ReduceOp::Sum) const {
    // Flipping the top bit keeps large unsigned values in order.
    if constexpr (std::unsigned_integral<T> && sizeof(T) == sizeof(int64_t)) {
      const T flip = op == ReduceOp::Min || op == ReduceOp::Max ? T{1} << 63U : 0;
      return static_cast<T>(reduce_number(static_cast<int64_t>(value ^ flip), op)) ^ flip;
    } else {
      return static_cast<T>(reduce_number(static_cast<detail::Wide<T>>(value), op));
    }
  }

  template <detail::Number T>
  [[nodiscard]] T broadcast(T value, int root = 0) const {
    return static_cast<T>(broadcast_number(static_cast<detail::Wide<T>>(value), root));
  }

  template <detail::Number T>
  [[nodiscard]] std::vector<T> all_gather(T value) const {
    std::vector<T> values;
    for (const auto wide : gather_numbers(static_cast<detail::Wide<T>>(value))) values.push_back(static_cast<T>(wide));
    return values;
  }

  // Strings may hold any bytes, and differ in length.

  [[nodiscard]] std::string broadcast(std::string_view text, int root = 0) const;
  [[nodiscard]] std::vector<std::string> all_gather(std::string_view text) const;

  /// The group of the ranks that pass the same `color`, which is not negative. A collective.
  [[nodiscard]] World split(int color) const;

  /// The group of `ranks`, numbered in that order, or nothing on the other ranks. All ranks call it with the same list.
  [[nodiscard]] std::optional<World> subgroup(const std::vector<int>& ranks) const;

  /// Runs `work` on rank 0, or on the first rank of each node, and then on the others: for a download that the others
  /// then find done. All ranks call it, and `work` calls no collective.
  void rank_zero_first(const std::function<void()>& work, Scope first = Scope::RankZero) const;

 private:
  friend struct detail::Dispatch;

  World(std::shared_ptr<detail::Job> job, std::shared_ptr<detail::Group> group);

  // These exist for int64_t and double.
  template <class T>
  [[nodiscard]] T reduce_number(T value, ReduceOp op) const;
  template <class T>
  [[nodiscard]] T broadcast_number(T value, int root) const;
  template <class T>
  [[nodiscard]] std::vector<T> gather_numbers(T value) const;

  std::shared_ptr<detail::Job> job_;
  std::shared_ptr<detail::Group> group_;
  detail::Label label_;
};

/// Writes a description such as "4 ranks on 2 nodes, over gloo and shared memory".
std::ostream& operator<<(std::ostream& stream, const World& world);

}  // namespace lockstep
