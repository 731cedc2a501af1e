#!/usr/bin/env bash
# gpu_pack.sh BIN FOLDER: fills FOLDER and FOLDER.tar.gz with the GPU check's programs and scripts, the exporter, and every
# library that they need apart from PyTorch's and the C library. On a machine with the same PyTorch, run
# FOLDER/scripts/gpu_check.py.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bin=$1 folder=$2
left_to_the_machine='^lib(c|m|mvec|dl|pthread|rt|resolv|util|gomp|cuda)\.so'

rm -rf "$folder"
mkdir -p "$folder"/{bin,lib,benchmarks,fixtures}
cp -r "$root/tests/fixtures/exported" "$folder/fixtures"
tar --create --exclude __pycache__ --directory "$root" python scripts/gpu_check.py scripts/gpu_checks |
  tar --extract --directory "$folder"
cp "$root"/benchmarks/{contest,findings,gpu,peer,workloads}.py "$folder/benchmarks"
# A program with the simulated GPU is the plain one unless SIMULATED_GPUS is set, so the archive needs only that.
ln --symbolic simulated_train_images "$folder/bin/train_images"
ln --symbolic . "$folder/bin/simulated"
for program in gpu_tests gpu_scenario simulated_train_images simulated/lockstep-job bench_training lockstep{,-tools}; do
  strip -o "$folder/bin/$program" "$bin/$program"
  while read -r name _ path; do
    path=${path% (0x*}
    [[ $path == /* && $path != */site-packages/* && ! $name =~ $left_to_the_machine ]] || continue
    [[ -e $folder/lib/$name ]] || strip --strip-unneeded -o "$folder/lib/$name" "$path"
  done < <(ldd "$bin/$program")
done
tar --create --gzip --file "$folder.tar.gz" --directory "$(dirname "$folder")" "$(basename "$folder")"
echo "Packed $(du --human-readable "$folder.tar.gz" | cut -f1) into $folder.tar.gz"
