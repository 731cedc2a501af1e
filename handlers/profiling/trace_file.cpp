#include <lockstep/handlers/profiling/trace_file.h>

#include <algorithm>
#include <array>
#include <cmath>

#include <ATen/ops/from_blob.h>

#include <lockstep/core/file.h>
#include <lockstep/core/log.h>
#include <lockstep/formats/json.h>

namespace lockstep::detail {
namespace {

using nlohmann::json;

constexpr size_t kMostBytes = size_t{32} << 20U;
constexpr int kTrainingLane = 0;
constexpr int kBackgroundLane = 1;

std::string entry(const json& event) {
  return ",\n" + json_text(event);
}

double microseconds(Seconds duration) {
  return std::round(duration.count() * 1e9) / 1e3;
}

}  // namespace

TraceFile::TraceFile(int rank) : rank_(rank) {
  const auto describe = [&](const char* what, int lane, const json& arguments) {
    events_ += entry({{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", lane}, {"args", arguments}});
  };
  describe("process_name", kTrainingLane, {{"name", concat("rank ", rank)}});
  describe("process_sort_index", kTrainingLane, {{"sort_index", rank}});
  describe("thread_name", kTrainingLane, {{"name", "training"}});
  describe("thread_name", kBackgroundLane, {{"name", "communication"}});
}

void TraceFile::add(SpanKind kind, const std::string& name, int64_t iteration, Seconds start, Seconds length) {
  if (events_.size() > kMostBytes) return;
  constexpr std::array kCategories{"data", "compute", "collective", "collective", "handler"};
  events_ += entry({{"ph", "X"},
                    {"name", name},
                    {"cat", kCategories.at(static_cast<size_t>(kind))},
                    {"pid", rank_},
                    {"tid", kind == SpanKind::Background ? kBackgroundLane : kTrainingLane},
                    {"ts", microseconds(start)},
                    {"dur", microseconds(length)},
                    {"args", {{"iteration", iteration}}}});
}

void TraceFile::write(const World& world, const std::filesystem::path& path) {
  const at::Tensor own = at::from_blob(events_.data(), {std::ssize(events_)}, at::kByte);
  const std::vector<at::Tensor> parts = world.labelled("the timeline's trace").gather(own);
  if (world.rank() != 0) return;
  std::vector<std::string_view> pieces{R"({"displayTimeUnit":"ms","traceEvents":[)"};
  for (const at::Tensor& part : parts)
    pieces.emplace_back(static_cast<const char*>(part.const_data_ptr()), part.numel());
  pieces[1].remove_prefix(1);
  pieces.emplace_back("\n]}\n");
  try {
    write_pieces(path, pieces);
    if (std::ranges::any_of(pieces, [](std::string_view piece) { return piece.size() >= kMostBytes; }))
      log::warning("the trace in ", quote(path.string()), " ends early, at 32 MiB for each rank");
  } catch (const Error& error) {
    log::error("the trace is lost: ", error.what());  // That is no reason to lose the run too.
  }
}

}  // namespace lockstep::detail
