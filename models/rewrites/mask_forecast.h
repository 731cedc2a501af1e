#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include <lockstep/models/rewrites/host_slice.h>

namespace lockstep::detail::exported {

enum class MaskKind : uint8_t { Unknown, HidesNothing, Causal, Other };

/// Of a mask for attention on the CPU, in booleans or in numbers to add.
MaskKind kind_of_mask(const at::Tensor& expanded);

/// Tells the kinds of some masks before a forward pass, without a look at any device.
///
/// The host computes the masks too, once for each shape, from its own copies of the inputs. A batch in which the tokens
/// differ for the masks, as they do where there is padding, is not worth that: its masks stay unknown.
class MaskForecast {
 public:
  MaskForecast(const HostSlicer& slicer, const std::vector<ValueId>& masks);

  /// The graph's inputs that `kinds` needs.
  [[nodiscard]] const std::vector<ValueId>& sources() const { return sources_; }

  /// For each mask. It depends on this call alone.
  [[nodiscard]] std::vector<MaskKind> kinds(const Stack& sources, const Sizes& sizes);

 private:
  /// All that the masks depend on.
  using Key = std::vector<double>;

  struct Constant {
    at::Tensor on_host;
    int64_t version;
  };

  [[nodiscard]] bool add_sources(const Stack& sources, Stack& arguments) const;
  [[nodiscard]] bool add_shapes(const Sizes& sizes, Stack& arguments, Key& key) const;
  [[nodiscard]] bool add_digests(const Stack& arguments, Key& key) const;

  std::vector<ValueId> sources_;
  std::vector<Constant> constants_;  ///< The last of the sources.
  std::vector<Value> shapes_;
  Graph digests_;
  Graph masks_;

  std::mutex mutex_;
  std::map<Key, std::vector<MaskKind>> known_;
};

}  // namespace lockstep::detail::exported
