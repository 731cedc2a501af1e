#include <lockstep/engine/division.h>

#include <algorithm>

#include <lockstep/engine/data/loader_options.h>
#include <lockstep/engine/data/sampler.h>
#include <lockstep/engine/dealt_division.h>
#include <lockstep/engine/supervised.h>

namespace lockstep::detail {

std::shared_ptr<const Division> Division::asked_for(const World& world, const DataLoaderOptions& options,
                                                    int64_t samples, bool packs) {
  const std::vector<int64_t>& tokens = options.tokens;
  if (tokens.empty() && samples > 0 && (packs || options.micro_batch_tokens)) {
    fail("a DataLoader ", packs ? "that packs its samples" : "with micro_batch_tokens",
         " needs the option 'tokens', with the length of each sample");
  }
  if (options.micro_batch_tokens.value_or(1) < 1)
    fail("DataLoader's micro_batch_tokens must be 1 or more, not ", options.micro_batch_tokens.value_or(1));
  if (!options.micro_batch_size && tokens.empty()) return nullptr;
  if (options.micro_batch_size.value_or(1) < 1)
    fail("DataLoader's micro_batch_size must be 1 or more, not ", options.micro_batch_size.value_or(1));
  if (!tokens.empty() && std::ssize(tokens) != samples)
    fail("DataLoader has ", tokens.size(), " counts of tokens for ", samples, " samples");
  const auto wrong = std::ranges::find_if(tokens, [](int64_t count) { return count < 0 || count > INT32_MAX; });
  if (wrong != tokens.end()) fail("sample ", wrong - tokens.begin(), " cannot have ", *wrong, " tokens");

  if (world.exact()) return make_exact_division(world, options, packs);
  if (packs) return make_packed_division(world, options);
  return tokens.empty() ? make_division_by_rows(world, options) : make_division_by_tokens(world, options);
}

std::shared_ptr<const Division> Division::of(const World& world, std::shared_ptr<const Division> asked) {
  if (!asked)
    return world.exact() ? make_exact_division(world, {}, /*packs=*/false) : std::make_shared<const Division>(world);
  if (asked->ranks_ != world.size() || asked->rank_ != world.rank())
    fail("a DataLoader with a micro_batch_size or tokens needs the same World as the model");
  return asked;
}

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
