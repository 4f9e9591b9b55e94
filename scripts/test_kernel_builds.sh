#!/bin/sh
# Builds the kernels in another way than `make` does, in a copy of the project, and runs their tests there.
#
#     scripts/test_kernel_builds.sh WAY FOLDER [pytest's arguments]
#
# clang           for this machine, with clang
# sanitised       for this machine, with GCC's checks of every memory access
# aarch64         with GCC, under qemu-user
# aarch64-clang   with clang, under qemu-user
#
# FOLDER keeps an aarch64 Python for the next time. Making that needs root, and these Debian packages:
# debootstrap qemu-user gcc-aarch64-linux-gnu. Run `make lint` first, for its environment.
set -eu
project=$(cd "$(dirname "$0")/.." && pwd)
python=$project/.venv/bin/python
way=$1
mkdir -p "$2"
folder=$(cd "$2" && pwd)
shift 2

make_aarch64_python() {
    debootstrap --foreign --arch=arm64 --variant=minbase --include=python3,libstdc++6,libgomp1 bookworm "$folder/root"
    for package in "$folder"/root/var/cache/apt/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$folder/root"
    done
    install="$python -m pip install --quiet --target $folder/site --python-version 3.11 --only-binary :all:"
    install="$install --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64"
    # Later builds of PyTorch for aarch64 on PyPI bring gigabytes of CUDA. This one has all that the kernels need.
    $install --no-deps torch==2.10.0
    $install cloudpickle filelock fsspec huggingface_hub hypothesis jinja2 msgspec networkx numpy onnx onnxruntime \
        pillow psutil pytest rich safetensors scipy sympy typer
}

copy=$folder/$way
rm -rf "$copy"
mkdir "$copy"
(cd "$project" && git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$copy")
cd "$copy"
export PYTHONPATH="$copy/src" OMP_NUM_THREADS=1
run=$python
case $way in
    clang) export CC=clang ;;
    sanitised)
        export CC="gcc -fsanitize=address"
        run="env LD_PRELOAD=$(gcc -print-file-name=libasan.so):$(gcc -print-file-name=libstdc++.so) ASAN_OPTIONS=detect_leaks=0 $python"
        ;;
    aarch64) export CC=aarch64-linux-gnu-gcc ;;
    aarch64-clang) export CC="clang --target=aarch64-linux-gnu" ;;
    *) echo "There is no way '$way'." >&2 && exit 2 ;;
esac
case $way in aarch64*)
    [ -d "$folder/site" ] || make_aarch64_python
    export _PYTHON_HOST_PLATFORM=linux-aarch64
    # This processor has NEON and no SVE, with which emulated PyTorch itself gives wrong gradients.
    run="qemu-aarch64 -cpu neoverse-n1 -L $folder/root -E PYTHONPATH=$copy/src:$folder/site $folder/root/usr/bin/python3.11"
esac
LDSHARED="$CC -shared" "$python" setup.py --quiet build_ext --inplace
unset _PYTHON_HOST_PLATFORM
exec $run -m pytest tests/kernels "$@"
