# shellcheck shell=bash
# Fetches distilbert/distilgpt2 (Hugging Face, Apache 2.0 licence) and exports its folder as DISTILGPT2_DIR.

: "${cache:?source environment.sh first}"

fetch_distilgpt2() {
  say "Fetching distilgpt2 (350 MB) into $1"
  HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 python - "$1" <<'PYTHON'
import sys
from huggingface_hub import hf_hub_download

for name in ("config.json", "model.safetensors", "tokenizer.json", "vocab.json", "merges.txt"):
    hf_hub_download("distilbert/distilgpt2", name, local_dir=sys.argv[1])
PYTHON
}

find_distilgpt2() {
  [[ -n ${DISTILGPT2_DIR:-} ]] && return
  export DISTILGPT2_DIR=$cache/distilgpt2
  once "$DISTILGPT2_DIR/.fetched" fetch_distilgpt2 "$DISTILGPT2_DIR" ||
    die "could not fetch distilgpt2. Set DISTILGPT2_DIR to a copy of it, or run other tests by name"
}
