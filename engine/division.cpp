#include <lockstep/engine/division.h>

#include <lockstep/engine/data/sampler.h>
#include <lockstep/engine/supervised.h>

namespace lockstep::detail {

Division::Division(const std::optional<World>& world)
    : rank_(world ? world->rank() : 0), ranks_(world ? world->size() : 1), is_in_exact_job_(world && world->exact()) {}

AnyPieces Division::load(const Sampler& sampler, int64_t epoch, int64_t batch, bool /*may_draw*/,
                         c10::function_ref<std::shared_ptr<void>(const ShareRequest&)> read) const {
  return {{read(sampler.request(epoch, batch, rank_, ranks_))}};
}

std::unique_ptr<Source> Division::divide(std::unique_ptr<Source> data) const {
  return data;
}

SupervisedOutput Division::run(const std::vector<Piece>& /*rounds*/,
                               c10::function_ref<SupervisedOutput(size_t, bool)> compute, Action /*end_batch*/) const {
  return compute(0, true);
}

at::Tensor Division::sum(const World& world, const at::Tensor& rows) const {
  const at::Tensor totals = rows.sum(0);
  world.all_reduce(totals);
  return totals;
}

void Division::check_metric(const std::string& name) const {
  if (!is_in_exact_job_) return;
  fail("in exact mode, the metric ", quote(name),
       " can be attached only to a supervised engine. Call its update() within the pieces' for_each");
}

}  // namespace lockstep::detail
