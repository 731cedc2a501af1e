#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <lockstep/distributed/sharding/parameter_server.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {

/// Parameters of which this rank keeps only its shard. A parcel is gathered when an operator needs it, and freed when
/// others have taken its place. The one that came next last time is gathered ahead. The vectors stay until an `edit`.
class ParameterShards {
 public:
  struct Options {
    /// While a model is being built, nothing stays gathered, and rank 0's edits count.
    bool is_building = false;
    bool gathers_ahead = false;
  };

  /// A collective.
  ParameterShards(World world, std::shared_ptr<ParameterServer> server, Options options);
  ParameterShards(const ParameterShards&) = delete;
  ParameterShards& operator=(const ParameterShards&) = delete;
  ~ParameterShards();

  [[nodiscard]] const World& world() const { return world_; }

  /// `storage` has the parcel's memory from that byte on whenever it is gathered, until it is removed.
  void add_member(size_t parcel, DeferredStorage& storage, int64_t offset);
  void remove_member(size_t parcel, const DeferredStorage& storage);

  /// Keeps the parcel gathered until `release`, and returns it. Any thread may call them.
  at::Tensor hold(size_t parcel);
  void release(size_t parcel) noexcept;

  [[nodiscard]] bool is_in_use(size_t parcel);

  /// Says that a parcel no longer has the values of its shards. It is freed as soon as nothing holds it.
  void spoil(size_t parcel);

  /// Runs what writes to this rank's shards. No rank may be still to read their old values.
  void edit(const std::function<void()>& change);

 private:
  struct Gathered {
    std::map<DeferredStorage*, int64_t, std::less<>> members;
    at::Tensor whole;
    Arrival arrival;
    std::optional<c10::Stream> used_on;  ///< Set once the members have the memory.
    int holds = 0;
    bool is_spoilt = false;
  };

  void start_gathering(size_t parcel, bool in_background);
  void make_room_for(size_t parcel);
  void take_into_use(size_t parcel);
  void gather_what_follows(size_t parcel);
  void free(size_t parcel) noexcept;
  void note_next(std::optional<size_t> parcel);

  World world_;
  Options options_;
  std::shared_ptr<ParameterServer> server_;
  int64_t server_number_;

  std::mutex mutex_;
  std::vector<Gathered> parcels_;
  std::vector<size_t> in_use_;  ///< The latest to be held is last.
  std::optional<size_t> ahead_;

  /// What followed each two parcels. Two tell forward from backward, and backward from a block's second run.
  using History = std::pair<std::optional<size_t>, std::optional<size_t>>;
  std::map<History, std::optional<size_t>> successors_;
  History history_;
};

}  // namespace lockstep::detail
