#pragma once

#include <cmath>
#include <cstdint>

#include <lockstep/core/text.h>

namespace lockstep {

/// Of a series of durations, which it does not keep.
class TimeStatistics {
 public:
  void detail_add(Seconds duration) {
    if (count_ == 0 || duration < min_) min_ = duration, min_index_ = count_;
    if (count_ == 0 || duration > max_) max_ = duration, max_index_ = count_;
    const Seconds earlier_mean = mean();
    total_ += duration;
    ++count_;
    squares_ += (duration - earlier_mean).count() * (duration - mean()).count();
  }

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] Seconds total() const { return total_; }
  [[nodiscard]] Seconds mean() const { return count_ > 0 ? total_ / static_cast<double>(count_) : Seconds(0); }
  [[nodiscard]] Seconds min() const { return min_; }
  [[nodiscard]] Seconds max() const { return max_; }

  /// Their first places in the series, from 0.
  [[nodiscard]] int64_t min_index() const { return min_index_; }
  [[nodiscard]] int64_t max_index() const { return max_index_; }

  /// That of a sample, so 0 for a single duration.
  [[nodiscard]] Seconds deviation() const {
    return Seconds(count_ > 1 && squares_ > 0 ? std::sqrt(squares_ / static_cast<double>(count_ - 1)) : 0);
  }

 private:
  int64_t count_ = 0;
  Seconds total_{0};
  Seconds min_{0};
  Seconds max_{0};
  int64_t min_index_ = 0;
  int64_t max_index_ = 0;
  double squares_ = 0;  ///< Of the distances from the mean.
};

}  // namespace lockstep
