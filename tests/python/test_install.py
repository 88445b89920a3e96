"""A separate CMake project, made of the manual's samples, builds and trains."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from doc_samples import PAGES, ROOT, samples
from installed_package import libraries_from_the_system

pytestmark = pytest.mark.slow

BUILD = ROOT / os.environ.get("EBBTIDE_BUILD_DIR", "build/main")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_project(folder, lists):
    folder.mkdir()
    (folder / "CMakeLists.txt").write_text(lists)
    codes = [code for page in PAGES for _, code in samples(page, "cpp")]
    body = "".join("{\n" + re.sub("#include .*", "", code) + "}\n" for code in codes)
    program = (ROOT / "tests/consumer/main.cpp.in").read_text()
    (folder / "main.cpp").write_text(program.replace("@SAMPLES@", body))
    torch.jit._trace.trace(torch.nn.Linear(32, 32), torch.ones(1, 32)).save(folder / "net.pt")


def build_and_train(folder, *options):
    run("cmake", "-S", folder, "-B", folder / "build", "-G", "Ninja", *options)
    run("cmake", "--build", folder / "build", "--target", "train")
    assert re.match(r"[1-9]\d* ops recomputed", run(folder / "build/train", cwd=folder))


@pytest.fixture
def lists():
    return samples(ROOT / "docs/cpp.md", "cmake")[0][1]


@pytest.fixture
def prefix(tmp_path):
    run("cmake", "--install", BUILD, "--component", "cpp", "--prefix", tmp_path / "first place")
    return (tmp_path / "first place").rename(tmp_path / "moved here")


@pytest.mark.filterwarnings("ignore:(?!ebbtide)")
def test_find_package(lists, prefix, tmp_path):
    write_project(tmp_path / "user", lists)
    build_and_train(tmp_path / "user", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert "t4" in run(prefix / "bin/ebbtide", "devices")


@pytest.mark.filterwarnings("ignore:(?!ebbtide)")
@pytest.mark.timeout(1800)
@pytest.mark.skipif("not config.option.rebuild", reason="builds all again; needs --rebuild")
def test_add_subdirectory(lists, tmp_path):
    write_project(tmp_path / "user", re.sub(r"find_package.*", "add_subdirectory(ebbtide)", lists))
    (tmp_path / "user/ebbtide").symlink_to(ROOT)
    build_and_train(tmp_path / "user", f"-DEBBTIDE_TORCH_ROOT={Path(torch.__file__).parent}")


def test_find_package_refuses_another_torch(lists, prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(lists)
    other = tmp_path / "torch"
    for name in ("lib/libtorch_cpu.so", "include/torch/headeronly/version.h"):
        (other / name).parent.mkdir(parents=True)
        (other / name).write_text(
            "".join(f"#define TORCH_VERSION_{part} 9\n" for part in ("MAJOR", "MINOR", "PATCH"))
        )
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DEBBTIDE_TORCH_ROOT={other}"]
    done = subprocess.run(["cmake", ".", *options], cwd=tmp_path, capture_output=True, text=True)
    assert re.search(r"was built for torch [\d.]+, but .* is 9.9.9", " ".join(done.stderr.split()))


def test_a_package_that_pip_built_needs_no_library_of_the_system():
    assert libraries_from_the_system() == []


@pytest.mark.parametrize("has_cuda", [True, False])
def test_without_cudas_headers_a_cuda_torch_is_refused_by_name(has_cuda, tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/lib" / ("libtorch_cuda.so" if has_cuda else "libtorch_cpu.so")).touch()
    script = f"""
        set(torch_root {tmp_path / "torch"})
        set(EBBTIDE_TORCH_LIBRARY_DIR {tmp_path / "torch/lib"})
        set(CMAKE_FIND_ROOT_PATH {tmp_path})
        set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
        include({ROOT / "scripts/cmake/CudaHeaders.cmake"})
    """
    (tmp_path / "find.cmake").write_text(script)
    done = subprocess.run(["cmake", "-P", tmp_path / "find.cmake"], capture_output=True, text=True)
    assert (done.returncode != 0) == has_cuda
    assert ("pip install nvidia-cuda-runtime" in " ".join(done.stderr.split())) == has_cuda


def test_the_library_has_no_cuda_runtime_of_its_own():
    library = BUILD / "torch_ext/libebbtide.so"
    assert "libcudart" not in run("readelf", "--dynamic", library)
    assert re.search(r" w cudaMemcpyAsync$", run("nm", "--dynamic", library), re.MULTILINE)
