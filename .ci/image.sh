#!/usr/bin/env bash
# Builds the Dockerfile on a local base, checks that the base survives, and trains in the image.
# It needs root, buildah, mmdebstrap and micromamba, but no Docker daemon and no GPU.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export BUILDAH_ISOLATION=chroot LC_ALL=C
image=moe_plugin-check
scratch=$(mktemp --directory)
containers=()
clean_up() {
  buildah rm "${containers[@]}" &>/dev/null || true
  buildah rmi "$image" &>/dev/null || true
  rm -rf "$scratch"
}
trap clean_up EXIT

fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

open_container() { # the variable that gets its name, and its image
  containers+=("$(buildah from --pull-never "$2")")
  printf -v "$1" %s "${containers[-1]}"
}

# Like NVIDIA's image, it has a torch whose version no index has, Transformer Engine (the Python
# half), an old NumPy, and pins of its own that conflict with ours. It has no Triton and no NVRTC.
make_base() {
  local root=$scratch/root bundle=/etc/ssl/certs/ca-certificates.crt container site
  mmdebstrap --quiet --variant=essential bookworm "$root"
  micromamba create --quiet --yes --prefix "$root/opt/conda" --relocate-prefix /opt/conda \
    --channel conda-forge python=3.12 pip pytorch-cpu=2.13 numpy=1.26
  site=$root/opt/conda/lib/python3.12/site-packages
  mv "$site"/torch-*.dist-info "$site/torch-2.11.0a0+vendor.dist-info"
  sed --in-place 's/^Version: .*/Version: 2.11.0a0+vendor/' "$site"/torch-*.dist-info/METADATA
  echo pydantic==1.10.0 >"$root/etc/vendor-pins.txt"
  install -D --mode 644 $bundle "$root$bundle" # pip trusts what this machine trusts

  open_container container scratch
  buildah add --quiet "$container" "$root" /
  buildah config --env PATH=/opt/conda/bin:/usr/bin --env PIP_CERT=$bundle \
    --env PIP_CONSTRAINT=/etc/vendor-pins.txt "$container"
  buildah run "$container" pip install --quiet --no-cache-dir --no-deps transformer-engine==2.16.0
  buildah commit --quiet "$container" "$1" >/dev/null
}

files_in() {
  buildah run "$1" find /opt/conda -type f ! -name '*.pyc' -printf '%p %s %Ts\n' | sort
}

packages_in() {
  buildah run "$1" pip list --format freeze --exclude moe_plugin | tr 'A-Z_' 'a-z-' | sort
}

# The base stays in buildah's storage for the next call, until its recipe changes.
base=moe_plugin-base:$(declare -f make_base | cksum | cut -d ' ' -f 1)
buildah inspect --type image "$base" &>/dev/null || make_base "$base"
buildah build --pull-never --build-arg "BASE_IMAGE=$base" --tag $image .
declare before after
open_container before "$base"
open_container after $image

echo "== The base's packages are untouched, and what was added is pinned"
files_in "$before" >"$scratch/files.before"
files_in "$after" >"$scratch/files.after"
changed=$(comm -23 "$scratch"/files.{before,after} | sed -n 1,20p)
[[ ! $changed ]] || fail "The image replaces files of its base, among them:" "$changed"
packages_in "$before" >"$scratch/packages.before"
packages_in "$after" >"$scratch/packages.after"
unpinned=$(comm -13 "$scratch"/packages.{before,after} | comm -23 - <(sort docker/constraints.txt))
[[ ! $unpinned ]] || fail "docker/constraints.txt lacks:" "$unpinned"

echo "== A plain install would keep the base's torch too"
plan=$(buildah run "$after" pip install --dry-run /opt/moe_plugin | grep '^Would install')
[[ $plan != *' torch-'* ]] || fail "pip install . would replace the base's torch." "$plan"

# As scripts/docker.sh runs it: a user with no account in the image, in a folder of the host's.
install --directory --owner 4321 "$scratch/work"
as_user() {
  buildah run --user 4321:4321 --env USER=user --env HOME=/tmp --env CUDA_VISIBLE_DEVICES= \
    --volume "$scratch/work:/work" --workingdir /work "$after" "$@"
}

echo "== An ordinary user compiles a kernel of the cuda backend, and trains on two ranks"
as_user moe-plugin doctor
as_user python3 -c '
import torch
from moe_plugin.backends.cuda.compiler import compiled
from moe_plugin.backends.cuda.kernel import kernels_of_any_model
*_, kernel = kernels_of_any_model("sm_90", torch.bfloat16)
print(kernel.name, "has", len(compiled(kernel, "sm_90").cubin), "bytes")'
as_user env NPROC_PER_NODE=2 moe-plugin launch tiny training.steps=2 \
  model.expert_model_parallel_size=2
[[ $(wc -l <"$scratch/work/runs/tiny/metrics.jsonl") -eq 2 ]] || fail "The run logged no two steps."
echo "The image keeps its base, compiles a kernel and trains."
