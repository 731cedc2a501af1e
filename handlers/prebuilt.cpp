#include <lockstep/handlers/prebuilt.h>

namespace lockstep {

template class Engine<Batch, SupervisedOutput>;
template DefaultHandlers attach_defaults(SupervisedEngine&, const DefaultOptions&);
template Accuracy& EngineBase::keep(const std::string&, Accuracy&&);
template ProgressBar& EngineBase::keep(const std::string&, ProgressBar&&);

template DataLoader<Batch>::DataLoader(const World&, TensorDataset, const DataLoaderOptions&, detail::DefaultCollate);
template std::unique_ptr<detail::Source> detail::make_source<SupervisedEngine::EngineState>(DataLoader<Batch>&);
template std::unique_ptr<detail::Source> detail::make_source<SupervisedEngine::EngineState>(const DataLoader<Batch>&);

template struct detail::HeldRule<AdamWOptions>;
template class detail::HeldModule<ExportedModel>;
template TensorMap weights_of(const DataParallel<ExportedModel>&);
template SupervisedEngine supervised_evaluator(const DataParallel<ExportedModel>&, const EvaluatorOptions&);
template SupervisedEngine supervised_trainer(const DataParallel<ExportedModel>&, AdamW&, LossFunction, TrainerOptions);

}  // namespace lockstep
