# Sourced by .ci/run and scripts/sweep.sh, which set ROOT. Installs into .venv-ci.

extras=$ROOT/.venv-ci
current=$extras/current/bin/python

# Beside an environment, not into it. Transformer Engine's wheel, with no native library, would
# break Megatron if it could be imported.
install_aside() {
  local python=$1 folder=$extras/$2
  shift 2
  if [[ ! -f $folder/installed || $(<"$folder/installed") != "$*" ]]; then
    rm -rf "$folder"
    "$python" -m pip install --quiet --target "$folder" "$@" >&2 || return
    echo "$*" >"$folder/installed"
  fi
  echo "$folder"
}

# Each for its Python source alone.
install_te_releases() {
  local version
  for version in "$@"; do
    install_aside "$current" "te-releases/$version" --no-deps "transformer-engine==$version" >/dev/null
  done
}

# Each NVRTC of CUDA 12, with the bindings that load it.
install_cuda_12() {
  local version
  install_aside "$current" cuda-12/bindings --no-deps cuda-bindings==12.9.4 >/dev/null
  for version in "$@"; do
    install_aside "$current" "cuda-12/$version" "nvidia-cuda-nvrtc-cu12==$version" >/dev/null
  done
}

find_python_3_12() {
  local python
  for python in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
    "$python" -c '' 2>/dev/null && echo "$python" && return
  done
  micromamba create --quiet --yes --prefix "$extras/python" --channel conda-forge python=3.12 >&2 &&
    echo "$extras/python/bin/python"
}

# What users have on their GPUs. Hydra holds OmegaConf to the release that Megatron-Bridge does.
CURRENT_STACK=(torch==2.11.0 triton==3.6.0 megatron-core==0.21.0 hydra-core==1.3.8)

install_current_stack() {
  [[ -x $current ]] || "$(find_python_3_12)" -m venv "$extras/current"
  "$current" -m pip install --quiet "${CURRENT_STACK[@]}"
  install_aside "$current" te-current transformer-engine==2.17.0 einops onnx onnxscript >/dev/null
  install_aside "$current" cute --no-deps nvidia-cutlass==4.2.0.0 nvidia-cuda-runtime==13.0.96 \
    nvidia-cuda-cccl==13.0.85 nvidia-cuda-crt==13.0.88 >/dev/null
  install_aside "$current" bridge --no-deps megatron-bridge==0.8.0 peft==0.21.0 \
    accelerate==1.16.0 >/dev/null
  install_aside "$current" stacks/trl --no-deps trl==1.20.0 datasets==5.2.0 pandas==3.1.2 \
    dill==0.4.1 multiprocess==0.70.19 xxhash==4.1.0 >/dev/null
  install_te_releases 2.17.0 2.21.0
  install_cuda_12 12.8.93
}

install_into_current() {
  "$current" -m pip install --quiet --editable "${ROOT}[test]" "${CURRENT_STACK[@]}"
}

test_current() {
  PYTHON=$current MOE_PLUGIN_TEST_TE=$extras/te-current MOE_PLUGIN_TEST_CUTE=$extras/cute \
    MOE_PLUGIN_TEST_TE_RELEASES=$extras/te-releases MOE_PLUGIN_TEST_BRIDGE=$extras/bridge \
    MOE_PLUGIN_TEST_CUDA_12=$extras/cuda-12 MOE_PLUGIN_TEST_STACKS=$extras/stacks \
    test_quietly "$@"
}

test_quietly() {
  "$ROOT/scripts/test.sh" --quiet --disable-warnings --durations 8 "$@"
}

command -v g++ >/dev/null || { apt-get update && apt-get install --yes g++; }  # for the emulator
