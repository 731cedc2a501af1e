#pragma once

// The instances of templates that most programs use. The library holds them, so that a program compiles sooner.

#include <lockstep/distributed/optim/adam.h>
#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/supervised.h>
#include <lockstep/formats/weights.h>
#include <lockstep/handlers/defaults.h>
#include <lockstep/handlers/metrics/accuracy.h>

namespace lockstep {

extern template class Engine<Batch, SupervisedOutput>;
extern template DefaultHandlers attach_defaults(SupervisedEngine&, const DefaultOptions&);
extern template Accuracy& EngineBase::keep(const std::string&, Accuracy&&);
extern template ProgressBar& EngineBase::keep(const std::string&, ProgressBar&&);

extern template DataLoader<Batch>::DataLoader(const World&, TensorDataset, const DataLoaderOptions&,
                                              detail::DefaultCollate);
extern template std::unique_ptr<detail::Source> detail::make_source<SupervisedEngine::EngineState>(DataLoader<Batch>&);
extern template std::unique_ptr<detail::Source> detail::make_source<SupervisedEngine::EngineState>(
    const DataLoader<Batch>&);

extern template struct detail::HeldRule<AdamWOptions>;
extern template class detail::HeldModule<ExportedModel>;
extern template TensorMap weights_of(const DataParallel<ExportedModel>&);
extern template SupervisedEngine supervised_evaluator(const DataParallel<ExportedModel>&, const EvaluatorOptions&);
extern template SupervisedEngine supervised_trainer(const DataParallel<ExportedModel>&, AdamW&, LossFunction,
                                                    TrainerOptions);

}  // namespace lockstep
