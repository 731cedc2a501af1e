#include <lockstep/engine/micro_batch.h>

#include <lockstep/core/autocast.h>
#include <lockstep/core/trace.h>

namespace lockstep::detail {

bool runs_model(const DataParallelBase& model, int64_t rows, bool has_tensors) {
  if (rows > 0 || !model.holds_collectives()) return rows > 0;
  if (!has_tensors) {
    fail(
        "this rank's data has ended, but its model holds collectives and must run on every batch. Use a DataLoader of "
        "lockstep::Batch, or supply batches of no rows");
  }
  return true;
}

void run_forward(const DataParallelBase& model, Precision precision, const std::function<void()>& forward) try {
  const Span span(SpanKind::Compute, "forward");
  std::optional<Autocast> autocast;
  if (precision != Precision::Float32) autocast.emplace(model.world().device(), precision);
  forward();
} catch (c10::Error& error) {
  add_ways_out(error, model.world());
  throw;
}

at::Tensor as_prediction(const at::Tensor& output, Precision precision) {
  if (!output.defined()) return output;
  const bool widens = precision != Precision::Float32 && at::isReducedFloatingType(output.scalar_type());
  return widens ? output.detach().to(at::kFloat) : output.detach();
}

}  // namespace lockstep::detail
