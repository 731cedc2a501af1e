#include <lockstep/trackers/delivery/ledger.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/trackers/formats/append_file.h>
#include <lockstep/trackers/formats/protobuf.h>

namespace lockstep::detail {
namespace {

constexpr size_t kKeptBytes = sizeof(uint64_t) << 20U;

/// FNV-1a, since the hash is saved and must not depend on the standard library.
uint64_t hash_point(const std::string& name, int64_t step, double first, double second) {
  uint64_t hash = 0xCBF29CE484222325;
  const auto add = [&](std::string_view bytes) {
    for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  };
  add(name);
  add(little_endian(step));
  for (const double value : {first, second}) add(std::isnan(value) ? "NaN" : little_endian(value));
  return hash;
}

}  // namespace

uint64_t fingerprint(const Record& record) {
  if (const auto* point = std::get_if<ScalarPoint>(&record))
    return hash_point(point->name, point->step, point->value, -1);
  if (const auto* point = std::get_if<HistogramPoint>(&record))
    return hash_point(point->name, point->step, point->sum, point->sum_of_squares);
  return 0;
}

void Ledger::reserve(size_t count) const noexcept {
  constexpr size_t kSpare = 2000;  // For the points that still fit once a reservation has failed.
  try {
    AppendFile(path_).reserve((count + kSpare) * sizeof(uint64_t));
  } catch (...) {
    log::debug(message_of());
  }
}

void Ledger::add(std::span<const uint64_t> fingerprints) const noexcept {
  try {
    std::string bytes;
    for (const uint64_t one : fingerprints) bytes += one == 0 ? "" : little_endian(one);
    AppendFile file(path_);
    file.append(bytes);
    if (file.size() > 2 * kKeptBytes) write_file(path_, contents_of(path_).substr(file.size() - kKeptBytes));
  } catch (...) {
    log::debug(message_of());
  }
}

std::vector<uint64_t> Ledger::read() const {
  const std::string bytes = contents_of(path_);
  std::vector<uint64_t> fingerprints(bytes.size() / sizeof(uint64_t));
  if (!fingerprints.empty()) std::memcpy(fingerprints.data(), bytes.data(), std::span(fingerprints).size_bytes());
  std::ranges::sort(fingerprints);
  return fingerprints;
}

RepeatFilter::RepeatFilter(std::vector<uint64_t> fingerprints, bool keeps_later_points)
    : fingerprints_(std::move(fingerprints)), keeps_later_points_(keeps_later_points) {
  std::ranges::sort(fingerprints_);
}

bool RepeatFilter::is_repeat(const Record& record) {
  if (fingerprints_.empty() || std::holds_alternative<RunParameters>(record)) return false;
  const std::string series(series_of(record));
  if (moved_on_.contains(series)) return false;
  if (std::ranges::binary_search(fingerprints_, fingerprint(record))) return true;
  if (!keeps_later_points_) moved_on_.insert(series);
  return false;
}

}  // namespace lockstep::detail
