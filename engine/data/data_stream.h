#pragma once

#include <concepts>
#include <cstdint>
#include <utility>
#include <vector>

#include <lockstep/engine/data/source.h>
#include <lockstep/formats/state_dict.h>

namespace lockstep {

/// Data of unknown length that keeps its own position, of which each rank has one. An engine's checkpoints hold every
/// rank's, so a resume reads nothing twice. Each epoch is one pass, however long that turns out.
///
///   void start_pass(int64_t pass)        from 0. It is called again if nothing of that pass has been taken
///   std::optional<Batch> next()          nothing at the end of this rank's pass
///   StateDict state_dict()               this rank's position, after the batches that `next` has given
///   void load_state_dict(StateDict)      what the same rank saved
///
/// A second run that goes on within a pass takes the same object as it stands, unless it has an identity. Any other is
/// put where the last one was. Objects are told apart by address, so pass a new stream with `std::move` if it may lie
/// where the last one did. Only one engine at a time can run over a stream.
///
/// It may also have these:
///
///   void load_state_dicts(std::vector<StateDict>)   all ranks' positions, when the rank count has changed
///   Batch empty_batch()                  for a rank that has ended, so that the others can finish their pass
///   std::string identity()               for fixed data, what decides its order. A resume within a pass needs the same
template <class Data>
concept DataStream = Stateful<Data> && requires(Data& data) {
  data.start_pass(int64_t{0});
  data.next().has_value();
};

namespace detail {

template <class Data, class Typed>
class StreamSource final : public SourceOf<Data, Typed> {
 public:
  using SourceOf<Data, Typed>::SourceOf;

  [[nodiscard]] std::optional<int64_t> length() const override { return std::nullopt; }
  [[nodiscard]] bool keeps_its_place() const override { return true; }
  [[nodiscard]] bool is_stream() const override { return true; }
  [[nodiscard]] bool must_be_drained() const override { return kHasEmptyBatch; }

  [[nodiscard]] std::string identity() const override {
    if constexpr (requires { this->data_.identity(); }) {
      return this->data_.identity();
    } else {
      return "";
    }
  }

  [[nodiscard]] bool suits_any_rank_count() const override { return kCanBeDealt; }

  /// Within a pass, a stream is restored and not opened.
  void open(int64_t pass, int64_t /*skip*/) override { this->data_.start_pass(pass); }

  bool fetch(State& state) override {
    auto batch = this->data_.next();
    if (!batch.has_value()) return false;
    this->put(state, *std::move(batch));
    return true;
  }

  void fetch_nothing(State& state) override {
    if constexpr (kHasEmptyBatch) {
      this->put(state, this->data_.empty_batch());
    } else {
      SourceOf<Data, Typed>::fetch_nothing(state);
    }
  }

  [[nodiscard]] std::optional<StateDict> position() override { return this->data_.state_dict(); }

  void restore(const std::vector<StateDict>& positions, int rank, int ranks) override {
    if (std::ssize(positions) == ranks) return this->data_.load_state_dict(positions[rank]);
    if constexpr (kCanBeDealt) {
      this->data_.load_state_dicts(positions);
    } else {
      fail("the stream's position was saved on ", positions.size(), " ranks, and there are now ", ranks,
           ". Resume on as many, or give the stream a load_state_dicts");
    }
  }

 private:
  static constexpr bool kHasEmptyBatch = requires(Data& data) { data.empty_batch(); };
  static constexpr bool kCanBeDealt = requires(Data& data) { data.load_state_dicts(std::vector<StateDict>()); };
};

template <class Typed, class Data>
std::unique_ptr<Source> make_source(Data&& data) {
  if constexpr (Seekable<Data> || Iterable<Data>) {
    return std::make_unique<RangeSource<Data, Typed>>(std::forward<Data>(data));
  } else if constexpr (Generator<Data>) {
    return std::make_unique<GeneratorSource<Data, Typed>>(std::forward<Data>(data));
  } else {
    return std::make_unique<StreamSource<Data, Typed>>(std::forward<Data>(data));
  }
}

}  // namespace detail
}  // namespace lockstep
