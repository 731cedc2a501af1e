#!/usr/bin/env bash
# gpu_pack.sh BIN FOLDER: fills FOLDER with the GPU check's programs and scripts, and with every library that they need
# apart from PyTorch's and the C library. On a machine with the same PyTorch: python3 FOLDER/scripts/gpu_check.py
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bin=$1 folder=$2

rm -rf "$folder"
mkdir -p "$folder"/{bin,lib,scripts,benchmarks}
cp "$root/scripts/gpu_check.py" "$folder/scripts"
cp "$root"/benchmarks/{peer,workloads}.py "$folder/benchmarks"
for program in gpu_tests gpu_scenario train_images bench_training lockstep; do
  strip -o "$folder/bin/$program" "$bin/$program"
  while read -r name _ path _; do
    [[ $path == "$CONDA_PREFIX"/* && $path != */site-packages/* && $name != libgomp* ]] || continue
    [[ -e $folder/lib/$name ]] || strip --strip-unneeded -o "$folder/lib/$name" "$path"
  done < <(ldd "$bin/$program")
done
echo "Packed $(du --summarize --human-readable "$folder" | cut -f1) into $folder"
