#!/usr/bin/env bash
# Runs what CI leaves out: the exhaustive cases, other releases of our dependencies, and the image.
set -euo pipefail

ALL_PARTS=(cases te triton megatron transformers stacks image)
for part in "$@"; do
  if [[ " ${ALL_PARTS[*]} " != *" $part "* ]]; then
    echo "usage: scripts/sweep.sh [PART ...], with any of: ${ALL_PARTS[*]} (default: all)" >&2
    exit 2
  fi
done
[[ $# -gt 0 ]] || set -- "${ALL_PARTS[@]}"

cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/environment.sh
source .ci/environments.sh
install_current_stack
install_into_current

# Runs tests with one release of a package ahead of the current environment's.
test_with() {
  local package=$1 version=$2 folder
  shift 2
  echo "== $package $version"
  folder=$(install_aside "$current" "$package-$version" --no-deps "$package==$version") &&
    PYTHONPATH=$folder "$current" -c \
      "from importlib.metadata import version; assert version('$package') == '$version'" &&
    PYTHON=$current PYTHONPATH=$folder test_quietly "$@"
}

failed=()
for part in "$@"; do
  case $part in
    cases)
      install_cuda_12 12.3.107 12.6.77
      test_current -m exhaustive --ignore tests/backends/te --ignore tests/test_stacks.py || failed+=(cases)
      ;;
    te)
      install_te_releases 2.13.0 2.15.0 2.16.0
      test_current -m '' tests/backends/te/test_releases.py || failed+=(te)
      ;;
    triton)
      for version in 3.8.0 3.9.0; do
        test_with triton $version tests/backends/triton/test_dispatch.py || failed+=("triton-$version")
      done
      ;;
    megatron)
      for version in 0.17.1 0.18.2 0.19.2 0.20.1; do
        test_with megatron-core $version tests/megatron tests/training \
          -m 'smoke and not exhaustive and not slow' || failed+=("megatron-$version")
      done
      ;;
    transformers)
      echo "== transformers 4.57.6"
      old=$(install_aside "$current" transformers-4 --no-deps transformers==4.57.6 \
        tokenizers==0.22.2 huggingface-hub==0.36.0 requests urllib3 certifi charset-normalizer)
      # The newer hub beneath registers a pytest plugin that the old one lacks.
      PYTHON=$current PYTHONPATH=$old test_quietly -p no:huggingface_hub tests/cli/test_prepare.py ||
        failed+=(transformers)
      PYTHON=$current MOE_PLUGIN_TEST_TRANSFORMERS_4=$old test_quietly -m '' \
        tests/training/weights/test_export_files.py -k transformers_4 || failed+=(transformers)
      ;;
    stacks)
      install_aside "$current" stacks/verl --no-deps verl==0.9.1 megatron-bridge==0.6.2 >/dev/null
      install_aside "$current" stacks/ms-swift --no-deps ms-swift==4.6.0 mcore-bridge==1.6.5 >/dev/null
      install_aside "$current" stacks/axolotl --no-deps axolotl==0.21.0 addict >/dev/null
      # verl does not import on megatron-core 0.21, and ms-swift requires one before 0.20.
      older=$(install_aside "$current" megatron-core-0.19.2 --no-deps megatron-core==0.19.2)
      PYTHONPATH=$older test_current -m exhaustive tests/test_stacks.py || failed+=(stacks)
      ;;
    image)
      { command -v buildah && command -v mmdebstrap; } >/dev/null ||
        { apt-get update && apt-get install --yes --no-install-recommends buildah mmdebstrap; }
      .ci/image.sh || failed+=(image)
      ;;
  esac
done
[[ ${#failed[@]} -eq 0 ]] || { echo "Failed: ${failed[*]}" >&2; exit 1; }
