#include <lockstep/models/rewrites/rewrites.h>

#include <lockstep/core/error.h>

namespace lockstep::detail::exported {

void rewrite_for_speed(Program& program, const GraphRewrites& wanted) {
  const auto apply = [&](bool is_wanted, const char* name, const auto& rewrite) {
    if (const int64_t places = is_wanted ? rewrite(program.graph) : 0; places > 0)
      program.rewritten.push_back(concat(name, " (", places, ')'));
  };
  const auto with_held = [&](const auto& rewrite) {
    return [&](Graph& graph) { return rewrite(graph, program.held); };
  };
  apply(wanted.activations, "activations", fuse_activations);
  apply(wanted.unused_positions, "unused_positions", skip_unused_positions);
  apply(wanted.attention_masks, "attention_masks", with_held(simplify_attention_masks));
  apply(wanted.cross_entropy, "output_layer", with_held(join_output_layers));
  apply(wanted.cross_entropy, "cross_entropy", fuse_cross_entropies);
  apply(wanted.norms, "norms", fuse_norms);
  apply(wanted.rotations, "rotations", fuse_rotations);
  apply(wanted.gates, "gates", fuse_gates);
  apply(wanted.adapters, "adapters", fuse_adapters);
  apply(wanted.narrow_weights, "narrow_weights", with_held(keep_weights_narrow));
}

}  // namespace lockstep::detail::exported
