#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <lockstep/core/arrivals.h>
#include <lockstep/core/deferred_tensor.h>
#include <lockstep/distributed/sharding/shard_owners.h>

namespace lockstep::detail {

/// Buckets of parameters of which this rank keeps only its shard. A bucket is gathered when an operator needs it, and
/// freed when others have taken its place. The one that came next last time is gathered ahead.
class ParameterShards {
 public:
  struct Options {
    /// Of the latest to be used. Those that are held stay too, and one more may be on its way.
    size_t buckets_kept = 3;
    bool gathers_ahead = true;
  };

  /// A collective. `owns` are this rank's parts of the buckets.
  ParameterShards(World world, const ShardOwners& owners, std::vector<at::Tensor> owns,
                  const std::vector<Partition>& parts, Options options);
  ParameterShards(const ParameterShards&) = delete;
  ParameterShards& operator=(const ParameterShards&) = delete;
  ~ParameterShards();

  [[nodiscard]] const World& world() const { return world_; }

  /// `storage` has the bucket's memory from that byte on whenever it is gathered, until it is removed.
  void add_member(size_t bucket, DeferredStorage& storage, int64_t offset);
  void remove_member(size_t bucket, const DeferredStorage& storage);

  /// Keeps the bucket gathered until `release`. Any thread may call them.
  void hold(size_t bucket);
  void release(size_t bucket) noexcept;

  /// Says that a held bucket has been written to, and no longer has the values of its shards.
  void spoil(size_t bucket);

  /// Runs what writes to this rank's shards. No rank may be still to read their old values.
  void edit(const std::function<void()>& change);

 private:
  class Server;

  struct Gathered {
    std::map<DeferredStorage*, int64_t, std::less<>> members;
    at::Tensor whole;
    Arrival arrival;
    std::optional<c10::Stream> used_on;  ///< Set once the members have the memory.
    int holds = 0;
    bool is_spoilt = false;
  };

  void start_gathering(size_t bucket, bool in_background);
  void take_into_use(size_t bucket);
  void free(size_t bucket) noexcept;
  void note_next(std::optional<size_t> bucket);

  World world_;
  Options options_;
  std::shared_ptr<Server> server_;
  int64_t server_number_;

  std::mutex mutex_;
  std::vector<Gathered> buckets_;
  std::vector<size_t> in_use_;  ///< The latest to be held is last.
  std::optional<size_t> ahead_;

  /// What followed each two buckets. Two tell forward from backward, and backward from a block's second run.
  using History = std::pair<std::optional<size_t>, std::optional<size_t>>;
  std::map<History, std::optional<size_t>> successors_;
  History history_;
};

}  // namespace lockstep::detail
