"""A run's C example on QEMU's Cortex-M4: its answers against LiteRT's, its arena, and the size of the runtime's code.

    apt-get install gcc-arm-none-eabi libstdc++-arm-none-eabi-newlib qemu-system-arm
    netcarve export RUN --format c
    python benchmarks/cortex_m.py RUN PICTURES_DIR SOURCES --work FOLDER

SOURCES has clones of tensorflow/tflite-micro and ARM-software/CMSIS-NN, and of espressif/esp-tflite-micro for its
copies of the headers that the first would download. Only the kernels that `--target micro` uses are built.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
import torch
from measuring import print_row

from netcarve.export.litert.interpreters import Interpreter
from netcarve.export.predict import prepare

MAIN = Path(__file__).with_name("cortex_m_main.cpp").absolute()
FLAGS = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -ffunction-sections -fdata-sections -DNDEBUG"
FLAGS += " -DTF_LITE_STATIC_MEMORY -DTF_LITE_STRIP_ERROR_STRINGS"
COMPILERS = {
    ".c": "arm-none-eabi-gcc -O2",
    ".cc": "arm-none-eabi-g++ -Os -std=c++17 -fno-rtti -fno-exceptions -fno-threadsafe-statics",
}
LINKING = "--specs=rdimon.specs -Wl,--gc-sections,--section-start=.vectors=0,--undefined=vectors,-Ttext-segment=0x10000"
EMULATOR = "qemu-system-arm -M mps2-an386 -display none -nic none -semihosting-config enable=on,target=native -kernel"
HEADERS = ["tflite-micro", "CMSIS-NN", "CMSIS-NN/Include"]
HEADERS += [f"esp-tflite-micro/third_party/{name}" for name in ("flatbuffers/include", "gemmlowp", "ruy")]
KERNELS = ("add", "conv", "depthwise_conv", "fully_connected", "pad", "pooling")
SHARED = {  # under tensorflow/lite
    "micro": "micro_allocat* micro_context micro_interpreter* micro_op_resolver micro_resource_variable micro_utils "
    "micro_log memory_helpers flatbuffer_utils debug_log arena_allocator/* memory_planner/* tflite_bridge/*",
    "micro/kernels": "kernel_util reshape reshape_common " + " ".join(f"{name}_common" for name in KERNELS),
    "kernels/internal": "common quantization_util portable_tensor_utils tensor_ctypes runtime_shape",
    ".": "core/api/* core/c/* kernels/kernel_util ../**/schema_utils ../**/error_reporter",
}
CMSIS_PARTS = ("BasicMath", "Convolution", "FullyConnected", "NNSupport", "Pad", "Pooling", "Transpose")


def runtime_files(sources: Path, with_cmsis: bool) -> list[Path]:
    lite = sources / "tflite-micro/tensorflow/lite"
    files = [
        path
        for folder, names in SHARED.items()
        for name in names.split()
        for path in (lite / folder).glob(f"{name}.cc")
    ]
    files += [lite / "micro/kernels" / ("cmsis_nn" if with_cmsis else "") / f"{name}.cc" for name in KERNELS]
    for part in CMSIS_PARTS if with_cmsis else ():
        files += (sources / "CMSIS-NN/Source" / f"{part}Functions").glob("*.c")
    unneeded = ("_test", "_f16", "_f32", "_flt")
    return sorted({path.resolve() for path in files if not any(word in path.name for word in unneeded)})


def output_of(command: str, *arguments: object, folder: Path) -> str:
    return subprocess.check_output([*command.split(), *map(str, arguments)], cwd=folder, text=True)


def flash_of(program: str, folder: Path) -> int:
    code, data = output_of("arm-none-eabi-size", program, folder=folder).splitlines()[1].split()[:2]
    return int(code) + int(data)


def build(source: Path, sources: Path, with_cmsis: bool, folder: Path) -> None:
    """Write model.elf and empty.elf. The runtime's object files are made once."""
    flags = [*FLAGS.split(), *(f"-I{sources / name}" for name in HEADERS), *(["-DCMSIS_NN"] if with_cmsis else [])]
    objects = {"_".join(path.parts[-3:]) + ".o": path for path in runtime_files(sources, with_cmsis)}
    for name, path in objects.items():
        if not (folder / name).exists():
            output_of(COMPILERS[path.suffix], *flags, "-c", path, "-o", name, folder=folder)
    output_of(COMPILERS[".c"], *flags, "-c", source / "model_data.c", folder=folder)
    link = [*flags, *LINKING.split(), MAIN]
    output_of(COMPILERS[".cc"], *link, f"-I{source}", "model_data.o", *objects, "-o", "model.elf", folder=folder)
    output_of(COMPILERS[".cc"], *link, "-DWITHOUT_MODEL", "-o", "empty.elf", folder=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("run", "pictures", "sources"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--count", type=int, default=100)
    args = parser.parse_args()
    about = json.loads((args.run / "model/model.json").read_text())
    content = (args.run / "model/c/model.tflite").read_bytes()
    paths = sorted(args.pictures.glob("*/*"), key=lambda path: path.name)[: args.count]
    pictures = np.stack([prepare(path, about["input_shape"], about["resize"]["mode"]) for path in paths])
    expected = Interpreter(content, 1)(torch.from_numpy(pictures)).argmax(1).numpy()

    print_row("kernels", "answers as LiteRT's", "arena in use", "arena stated", "runtime's code")
    for name in ("reference", "CMSIS-NN"):
        folder = args.work / name
        folder.mkdir(parents=True, exist_ok=True)
        build(args.run / "model/c", args.sources, name == "CMSIS-NN", folder)
        (255 * pictures).round().astype(np.uint8).transpose(0, 2, 3, 1).tofile(folder / "pictures.bin")
        arena, *answers = map(int, output_of(EMULATOR, "model.elf", folder=folder).split())
        code = flash_of("model.elf", folder) - flash_of("empty.elf", folder) - len(content)
        print_row(name, f"{(answers == expected).sum()} of {len(paths)}", arena, about["c"]["arena_bytes"], code)


if __name__ == "__main__":
    main()
