#pragma once

// What the examples in the manual may use without declaring it. Nothing here is ever linked.

#include <torch/nn/module.h>

#include <lockstep/lockstep.h>

using lockstep::Event;

struct Net : torch::nn::Module {
  at::Tensor forward(const at::Tensor& inputs);
};

lockstep::TensorDataset train_set();
lockstep::TensorDataset test_set();

extern lockstep::World world;
extern lockstep::DataParallel<Net> model;
extern lockstep::AdamW optimizer;
extern lockstep::SupervisedEngine trainer;
extern lockstep::SupervisedEngine evaluator;
extern lockstep::DataLoader<lockstep::Batch> train;
extern lockstep::DataLoader<lockstep::Batch> test;
