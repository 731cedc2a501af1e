lockstep_layer(models
  exported_model.cpp recompute.cpp summary.cpp exported/loss_rule.cpp exported/loss_totals.cpp exported/row_sizes.cpp
  exported/aliases.cpp exported/archive.cpp exported/arithmetic.cpp exported/expression.cpp exported/functions.cpp
  exported/graph.cpp exported/graph_digest.cpp exported/graph_reader.cpp exported/higher_order.cpp exported/input_check.cpp
  exported/interpreter.cpp exported/model_file.cpp exported/modes.cpp exported/operators.cpp
  exported/portability.cpp exported/program.cpp exported/recomputation.cpp
  exported/schema.cpp exported/stored_tensors.cpp exported/structure.cpp
  rewrites/activations.cpp rewrites/adapters.cpp rewrites/attention_masks.cpp rewrites/chains.cpp
  rewrites/cross_entropy.cpp rewrites/dataflow.cpp rewrites/gates.cpp rewrites/host_slice.cpp rewrites/links.cpp
  rewrites/mask_forecast.cpp rewrites/mask_layout.cpp rewrites/mask_terms.cpp rewrites/masked_attention.cpp
  rewrites/narrow_weights.cpp rewrites/norms.cpp rewrites/output_layer.cpp rewrites/positions.cpp rewrites/rewrites.cpp
  rewrites/rotations.cpp)
target_link_libraries(lockstep_models
  PUBLIC lockstep::core
  PRIVATE lockstep::kernels $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
