#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include <lockstep/models/rewrites/host_slice.h>
#include <lockstep/models/rewrites/mask_layout.h>
#include <lockstep/models/rewrites/mask_terms.h>

namespace lockstep::detail::exported {

/// Tells the layouts of some masks before a forward pass, without a look at any device.
///
/// The host computes the masks too, once for each shape, from its own copies of the inputs. A batch in which the tokens
/// differ for the masks, as they do where there is padding or packing, is not worth that. Its masks stay unknown, but
/// for those on a GPU that their terms tell.
class MaskForecast {
 public:
  /// `terms` are those of each mask.
  MaskForecast(const HostSlicer& slicer, const std::vector<ValueId>& masks,
               std::vector<std::optional<MaskTerms>> terms);

  /// The graph's inputs that `layouts` needs.
  [[nodiscard]] const std::vector<ValueId>& sources() const { return sources_; }

  /// For each mask. It depends on this call alone.
  [[nodiscard]] std::vector<MaskLayout> layouts(const Stack& sources, const Call& call);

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
  [[nodiscard]] std::vector<MaskKind> kinds(const Stack& arguments, const Key& key);
  void follow_terms(const Stack& arguments, std::vector<MaskLayout>& layouts) const;

  std::vector<ValueId> sources_;
  std::vector<Constant> constants_;  ///< The last of the sources.
  std::vector<Value> shapes_;
  Graph digests_;
  Graph masks_;
  std::vector<std::optional<MaskTerms>> terms_;
  Graph operands_;  ///< Of all terms, in turn.

  std::mutex mutex_;
  std::map<Key, std::vector<MaskKind>> known_;
};

}  // namespace lockstep::detail::exported
