#pragma once

#include <concepts>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <lockstep/core/error.h>
#include <lockstep/core/identity.h>
#include <lockstep/engine/data/batch_conversion.h>
#include <lockstep/engine/state.h>
#include <lockstep/formats/state_dict.h>

namespace lockstep::detail {

class LoaderBase;

/// One rank's data, as the engine's loop sees it: batches that are put into the state, pass after pass.
class Source {
 public:
  virtual ~Source() = default;

  /// The batches in one pass, if that is known.
  [[nodiscard]] virtual std::optional<int64_t> length() const = 0;

  /// What decides the order of a loader's samples, whatever the rank count. Empty for data that each rank has its own
  /// of.
  [[nodiscard]] virtual std::string identity() const { return ""; }

  /// What a loader's samples are, as parts of the job's identity. It may read some.
  [[nodiscard]] virtual Identity parts() const { return {}; }

  /// Each number of rows that some rank's share of some batch has, as far as that is known.
  [[nodiscard]] virtual std::vector<int64_t> share_sizes() const { return {}; }

  /// Whether the data remembers how far it has been read, for as long as the process lives.
  [[nodiscard]] virtual bool keeps_its_place() const { return false; }

  /// Starts pass number `pass`, counted from 0, without its first `skip` batches.
  virtual void open(int64_t pass, int64_t skip) = 0;

  /// Returns false at the end of the pass, after which only `open` is called.
  virtual bool fetch(State& state) = 0;

  /// Supplies a batch with no samples.
  virtual void fetch_nothing(State& state) = 0;

  /// Whether each epoch is one pass, whose length may differ from the last one's.
  [[nodiscard]] virtual bool is_stream() const { return false; }

  /// Whether its position can be dealt out to other ranks, although it has no identity.
  [[nodiscard]] virtual bool suits_any_rank_count() const { return false; }

  /// Whether the pass must go on until every rank's data has ended, whatever the engine's policy.
  [[nodiscard]] virtual bool must_be_drained() const { return false; }

  /// This rank's, if it is a stream.
  [[nodiscard]] virtual std::optional<StateDict> position() { return std::nullopt; }

  /// Takes what `position` gave on each rank of the run that was saved.
  virtual void restore(const std::vector<StateDict>& /*positions*/, int /*rank*/, int /*ranks*/) {}

  /// The one that a loader's options ask for, if any.
  [[nodiscard]] virtual std::shared_ptr<const Division> division() const { return nullptr; }

  /// The same data as `State::detail_pieces`, or null if it has no global batches.
  [[nodiscard]] virtual std::unique_ptr<Source> in_pieces() const { return nullptr; }

  /// Whether the engine's checkpoints hold the data itself.
  bool is_tracked = false;
};

/// `convert` moves one of the loader's batches into one of the engine's.
std::unique_ptr<Source> make_piece_source(const LoaderBase& loader, std::shared_ptr<void> (*convert)(void* batch));

/// Data that can start any pass at any batch, as DataLoader can.
template <class Data>
concept Seekable = requires(Data& data) {
  data.pass(int64_t{0}, int64_t{0});
  { data.identity() } -> std::convertible_to<std::string>;
};

template <class Data>
concept Iterable = requires(Data& data) { std::begin(data) != std::end(data); };

/// A function that returns each batch in a `std::optional`, then nothing, and then starts again.
template <class Data>
concept Generator = requires(Data& data) { data().has_value(); };

/// `Data` is a reference, unless the engine was given a temporary to keep.
template <class Data, class Typed>
class SourceOf : public Source {
 public:
  explicit SourceOf(Data&& data) : data_(std::forward<Data>(data)) {}

  [[nodiscard]] std::optional<int64_t> length() const override {
    if constexpr (requires { static_cast<int64_t>(std::size(data_)); }) {
      return static_cast<int64_t>(std::size(data_));
    } else {
      return std::nullopt;
    }
  }

  [[nodiscard]] Identity parts() const override {
    if constexpr (requires { data_.detail_parts(); }) {
      return data_.detail_parts();
    } else {
      return {};
    }
  }

  [[nodiscard]] std::vector<int64_t> share_sizes() const override {
    if constexpr (requires { data_.detail_share_sizes(); }) {
      return data_.detail_share_sizes();
    } else {
      return {};
    }
  }

  void fetch_nothing(State& state) override {
    if constexpr (std::default_initializable<typename decltype(Typed::batch)::value_type>) {
      batch_in(state).emplace();
    } else {
      fail("UnevenData::EmptyBatches needs a batch type with a default constructor");
    }
  }

 protected:
  static auto& batch_in(State& state) { return static_cast<Typed&>(state).batch; }

  template <class Given>
  static void put(State& state, Given&& batch) {
    batch_in(state).emplace(converted_to<typename decltype(Typed::batch)::value_type>(std::forward<Given>(batch)));
  }

  Data data_;
};

/// A walk along a range, which moves on only when the next element is wanted.
template <class Range>
class Walk {
 public:
  Walk(Range&& range, int64_t skip) : range_(std::forward<Range>(range)), position_(std::begin(range_)) {
    for (; skip > 0 && advance(); --skip) {
    }
  }
  Walk(const Walk&) = delete;
  Walk& operator=(const Walk&) = delete;

  bool advance() {
    if (started_ && !ended_) ++position_;
    started_ = true;
    ended_ = ended_ || !(position_ != std::end(range_));
    return !ended_;
  }

  decltype(auto) current() { return *position_; }

 private:
  Range range_;
  decltype(std::begin(std::declval<Range&>())) position_;
  bool started_ = false;
  bool ended_ = false;
};

template <class Data, class Typed>
class RangeSource final : public SourceOf<Data, Typed> {
 public:
  using SourceOf<Data, Typed>::SourceOf;

  [[nodiscard]] std::string identity() const override {
    if constexpr (Seekable<Data>) {
      return this->data_.identity();
    } else {
      return "";
    }
  }

  void open([[maybe_unused]] int64_t pass, int64_t skip) override {
    walk_.reset();
    walk_.emplace(range_for(this->data_, pass, skip), Seekable<Data> ? 0 : skip);
  }

  bool fetch(State& state) override {
    if (!walk_ || !walk_->advance()) return false;
    if constexpr (Seekable<Data>) {
      this->put(state, std::move(walk_->current()));
    } else {
      this->put(state, walk_->current());
    }
    return true;
  }

  [[nodiscard]] std::shared_ptr<const Division> division() const override {
    if constexpr (std::is_base_of_v<LoaderBase, std::remove_cvref_t<Data>>) {
      return this->data_.detail_division();
    } else {
      return nullptr;
    }
  }

  [[nodiscard]] std::unique_ptr<Source> in_pieces() const override {
    if constexpr (std::is_base_of_v<LoaderBase, std::remove_cvref_t<Data>>) {
      using Given = std::remove_cvref_t<decltype(*this->data_.pass(0, 0).begin())>;
      using Wanted = decltype(Typed::batch)::value_type;
      return make_piece_source(this->data_, [](void* batch) -> std::shared_ptr<void> {
        return std::make_shared<Wanted>(converted_to<Wanted>(std::move(*static_cast<Given*>(batch))));
      });
    } else {
      return nullptr;
    }
  }

 private:
  static decltype(auto) range_for(Data& data, [[maybe_unused]] int64_t pass, [[maybe_unused]] int64_t skip) {
    if constexpr (Seekable<Data>) {
      return data.pass(pass, skip);
    } else {
      return (data);
    }
  }

  std::optional<Walk<decltype(range_for(std::declval<Data&>(), 0, 0))>> walk_;
};

template <class Data, class Typed>
class GeneratorSource final : public SourceOf<Data, Typed> {
 public:
  using SourceOf<Data, Typed>::SourceOf;

  [[nodiscard]] bool keeps_its_place() const override { return true; }

  /// A generator cannot be rewound, so it starts again only after its own end.
  void open(int64_t /*pass*/, int64_t skip) override {
    ended_ = false;
    for (; skip > 0 && !ended_; --skip) ended_ = !this->data_().has_value();
  }

  bool fetch(State& state) override {
    if (ended_) return false;
    auto batch = this->data_();
    if (!batch.has_value()) return false;
    this->put(state, *std::move(batch));
    return true;
  }

 private:
  bool ended_ = false;
};

}  // namespace lockstep::detail
