// Runs the model of a finished run.

#include <lockstep/jobs/training/examination.h>
#include <lockstep/jobs/training/recipe.h>
#include <lockstep/jobs/training/training.h>

namespace lockstep::jobs {
namespace {

Model finished_model(const World& world, const Job& job, const Prepared& prepared) {
  const ExportedModel network(prepared.model_file());
  load_trained_weights(job, prepared, network);
  for (const at::Tensor& parameter : network.parameters())
    parameter.requires_grad_(false);  // So it gets no gradient's memory.
  return {world, network, {.channels_last = true}};
}

}  // namespace

Json evaluate(const World& world, const Job& job, const Prepared& prepared, const Samples& samples) {
  const Model model = finished_model(world, job, prepared);
  const std::unique_ptr<Criterion> criterion = criterion_of(job, prepared);
  return examiner_of(job, prepared, model, *criterion)->examine(samples, {}).scores;
}

void predict(const World& world, const Job& job, const Prepared& prepared, const Samples& samples, std::ostream& csv) {
  const Model model = finished_model(world, job, prepared);
  const std::unique_ptr<Criterion> criterion = criterion_of(job, prepared);
  examiner_of(job, prepared, model, *criterion)->tabulate(samples, csv);
}

}  // namespace lockstep::jobs
