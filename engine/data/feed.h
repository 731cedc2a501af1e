#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/distributed/world.h>
#include <lockstep/engine/data/source.h>
#include <lockstep/formats/state_dict.h>

namespace lockstep {

/// What happens when some ranks' data ends before the others'. A DataLoader's never does.
enum class UnevenData : uint8_t {
  StopAtShortest,  ///< The pass ends for all.
  EmptyBatches,    ///< Those ranks step on default-constructed batches, which must count for nothing.
};

namespace detail {

/// Feeds an engine from its Source, so that all ranks agree on where each pass ends, and keeps the position.
class Feed {
 public:
  /// Without one, it is an error if a rank's data ends before another's.
  std::optional<UnevenData> policy;

  /// Takes the data of a run, and goes on from the present position in it. A collective.
  /// `is_same_object` says that it is the very data of the last run, which may still stand where that left it. `peers`
  /// is `world` if that has other ranks.
  void connect(std::unique_ptr<Source> source, const std::optional<World>& world, const std::optional<World>& peers,
               bool is_same_object);

  /// Both let the data go. The first keeps a stream's position, and the second is for a run that has failed.
  void disconnect();
  void abandon();

  [[nodiscard]] bool is_connected() const { return source_ != nullptr; }

  [[nodiscard]] bool is_stream() const { return source_->is_stream(); }

  /// The batches in a pass, if all ranks know theirs.
  [[nodiscard]] std::optional<int64_t> length() const { return length_; }
  [[nodiscard]] std::vector<int64_t> share_sizes() const { return source_->share_sizes(); }

  /// The data's parts of the job's identity, which outlast the connection. They are empty until `keep_parts`.
  [[nodiscard]] const Identity& parts() const { return parts_; }
  void keep_parts();

  /// Puts the next batch in the state, or returns false on all ranks. A collective unless `length` is known.
  bool fetch(State& state) {
    if (!is_open_) open();
    if (pass_ended_) return false;
    if (!length_) return fetch_of_unknown_length(state);
    if (index_ >= own_length_) {
      source_->fetch_nothing(state);
    } else if (!source_->fetch(state)) {
      fail("the data gave its size as ", own_length_, " batches, but ended after ", index_);
    }
    pass_ended_ = ++index_ >= *length_;
    return true;
  }

  /// Moves the data to the position. `fetch` does so when it has to.
  void open();

  void start_next_pass();

  /// For a new run, which starts with the first pass or with the next one.
  void restart(bool from_first_pass);

  [[nodiscard]] bool has_same_data() const { return position_identity_.empty() || position_identity_ == identity_; }

  /// Throws if the position means something else in the connected data than in the data that it was saved with.
  /// Between passes, where any data can go on, it returns whether the data has changed.
  bool check_same_data();

  /// A collective, if the data is a stream.
  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  bool fetch_of_unknown_length(State& state);
  [[nodiscard]] std::vector<StateDict> gather_positions() const;

  std::optional<World> world_;  ///< Only if there are other ranks.
  std::unique_ptr<Source> source_;
  std::string identity_;
  Identity parts_;
  bool keeps_parts_ = false;
  std::optional<int64_t> length_;
  int64_t own_length_ = 0;
  bool is_open_ = false;
  bool own_data_ended_ = false;

  int64_t pass_ = 0;
  int64_t index_ = 0;  ///< The batches consumed in this pass, whatever has been prefetched.
  bool pass_ended_ = false;
  bool is_loaded_ = false;         ///< Whether the position comes from a checkpoint, and the data has yet to reach it.
  std::string position_identity_;  ///< That of the data in which the position was reached.

  // Of a stream: this rank's when it was disconnected, and all ranks' that `open` is to
  // restore.
  std::optional<StateDict> last_position_;
  std::vector<StateDict> positions_to_restore_;
};

}  // namespace detail
}  // namespace lockstep
