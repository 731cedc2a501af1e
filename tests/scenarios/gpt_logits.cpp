// gpt_logits MODEL TOKENS OUT writes the logits that the example's model gives, for a test to compare.

#include <lockstep/lockstep.h>

#include "gpt/corpus.h"
#include "gpt/hugging_face.h"

int main(int argc, char** argv) {
  if (argc != 4) return lockstep::kExitUsage;
  return lockstep::run({}, [&](const lockstep::World& /*world*/) {
    const gpt::Model model(gpt::read_shape(argv[1]));
    gpt::load_pretrained(model, argv[1]);
    const at::Tensor tokens = gpt::read_tokens(argv[2], model.shape().vocabulary).to(at::kLong);
    lockstep::save_safetensors(argv[3], {.tensors = {{"logits", model.forward(tokens.unsqueeze(0))}}});
  });
}
