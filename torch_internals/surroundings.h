#pragma once

#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <unordered_set>
#include <vector>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <lockstep/torch_internals/backward_on_this_thread.h>

namespace at {
struct RecordFunction;
}

namespace lockstep::detail {

/// What some code depends on and did not make itself: the tensors that it reads and writes, and the random generators.
/// While a `Watch` lives, they are noted from the operators that this thread calls.
class Surroundings {
 public:
  class Watch {
   public:
    explicit Watch(Surroundings& surroundings);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    uint64_t observer_ = 0;
    BackwardOnThisThread backward_;
  };

  /// While it lives, the generators and the tensors that the code wrote to are as it first found them.
  class Rewind {
   public:
    explicit Rewind(const Surroundings& surroundings);
    Rewind(const Rewind&) = delete;
    Rewind& operator=(const Rewind&) = delete;
    ~Rewind();

   private:
    std::vector<std::function<void()>> undo_;
  };

  /// The CPU, and those that its operators used.
  [[nodiscard]] const std::vector<at::Device>& devices() const { return devices_; }

  [[nodiscard]] bool is_written(const at::Tensor& tensor) const;

  /// Throws if the code did what cannot be rewound. An observer of operators cannot throw that itself.
  void check_can_rewind() const;

  /// Describes a tensor that the code only read, and that has been changed in place since.
  [[nodiscard]] std::optional<std::string> changed_input() const;

  /// Describes a tensor that the code read in place of one of its `earlier` run.
  [[nodiscard]] std::optional<std::string> input_replaced_since(const Surroundings& earlier) const;

  // For the observer.
  void note_arguments(const at::RecordFunction& call) noexcept;
  void note_results(const at::RecordFunction& call);

 private:
  struct Input {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    c10::VariableVersion counter;
    uint32_t version;
    std::string description;
    bool requires_grad;
    bool may_be_temporary;  ///< LibTorch makes some without an operator, as `from_blob` does.
    bool is_written = false;
    at::Tensor first_bytes;  ///< From before the first write.
  };

  void note_device(at::Device device);
  void note_generator(at::Generator generator);
  void note_input(const at::Tensor& tensor, bool is_written);

  std::map<const c10::StorageImpl*, Input> inputs_;
  std::vector<const c10::StorageImpl*> order_of_inputs_;
  std::unordered_set<const c10::StorageImpl*> made_;
  std::vector<at::Device> devices_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  std::exception_ptr obstacle_;
};

}  // namespace lockstep::detail
