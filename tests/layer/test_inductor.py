"""Unmodified `torch.compile` on the CPU, in the oldest and the newest PyTorch that is served."""

import json
import os
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import ROOT, packages_in, wait_until, write

pytestmark = pytest.mark.slow

# How many graphs a new container still traces and lowers.
SHARED = dict.fromkeys(("training", "constant", "operator", "precision", "flag", "guards"), (0, 0))
SHARED |= dict.fromkeys(("constant_tensor", "shared_memory"), (0, 0))
SHARED["offset"] = (0, 0)
ONLY_TRACED = dict.fromkeys(("function", "composite_operator", "subclass", "own_back_end"), (1, 0))
ONLY_TRACED["varying_float"] = (1, 0)
LEFT_ALONE = {
    "custom_operator": ((1, 1), "the custom operator own::square"),
    "overridden_formula": ((1, 2), "aten::linalg_matrix_exp has a kernel for Autograd"),
    "decomposition": ((1, 1), "into the decompositions, as aten.tan.default"),
    "lowering": ((1, 1), "into Inductor's lowerings, as aten.cosh.default"),
    "python_dispatcher": ((1, 1), "into the Python dispatcher"),
    "patched_method": ((1, 1), "into torch.Tensor, as sinh"),
    "custom_pass": ((1, 1), "as post_grad_custom_post_pass"),
    "pattern": ((1, 1), "into Inductor's patterns"),
    "choices": ((1, 1), "into Inductor, as its choices"),
    "device_code": ((1, 1), "device_op_overrides_dict, as cpu"),
    "frozen": ((1, 1), "freezing is set"),
    "switched_off": ((1, 1), "remote cache"),
    "own_remote": ((1, 1), "remote cache"),
}
UNCHANGING = "choices", "device_code", "switched_off", "own_remote"


class Application:
    def __init__(self, daemon, folder, version):
        self.daemon, self.folder = daemon, folder
        self.prefix = Path(packages_in("COMPILED_TEST_OTHER_TORCH"), version)

    def run(self, run, *cases, program="inductor_graphs.py", **variables):
        """Returns each case's results, and its numbers of traced and of lowered graphs."""
        home = tempfile.mkdtemp(dir=self.folder)
        variables = {"HOME": home, "TMPDIR": home, "PYTHONPATH": None} | variables
        command = self.prefix / "bin/python", ROOT / "tests/programs" / program, *cases
        said = run(*command, **variables).stdout
        lines = [json.loads(line) for line in said.splitlines() if line.startswith('["')]
        assert [name for name, *_ in lines] == list(cases) or "STALL" in variables, said
        return {x[0]: x[1] for x in lines}, {x[0]: tuple(x[2:]) for x in lines}

    def served(self, *cases, **variables):
        return self.run(self.daemon.serve, *cases, **variables)

    def direct(self, *cases, **variables):
        return self.run(self.daemon.direct, *cases, **variables)


@pytest.fixture(params=["oldest", "newest"])
def any_torch(request, daemon, tmp_path):
    return Application(daemon, tmp_path, request.param)


@pytest.fixture
def torch(daemon, tmp_path):
    return Application(daemon, tmp_path, "oldest")


def causes(daemon):
    return "\n".join(each.differences[0] for each in daemon.client.why(1000))


def test_new_container_compiles_only_what_has_changed(daemon, any_torch):
    cases = [*SHARED, *ONLY_TRACED, *LEFT_ALONE]
    changed = [f"{each}+" for each in cases if each not in UNCHANGING]
    expected, _ = any_torch.direct(*cases, *changed)
    assert [x for x in changed if expected[x] == expected[x[:-1]]] == ["flag+"]

    first, _ = any_torch.served(*cases)
    why = causes(daemon)
    assert [name for name, (_, cause) in LEFT_ALONE.items() if cause not in why] == []
    assert "failed" not in why

    second, compiled = any_torch.served(*cases, *changed)
    assert first.items() <= second.items() and second == expected
    left = {name: counts for name, (counts, _) in LEFT_ALONE.items()}
    # The newest PyTorch has the address of such a tensor in AOTAutograd's key, and traces again.
    compiled["constant_tensor"] = 0, compiled["constant_tensor"][1]
    assert {name: compiled[name] for name in cases} == SHARED | ONLY_TRACED | left
    assert compiled["flag+"] == (1, 1)
    assert compiled["guards+"] == (0, 0)  # the same variants, in another order


def test_ranks_finish_when_only_one_is_warm(new_daemon, any_torch, tmp_path):
    """Each rank has its own daemon, and all entries of the second are damaged."""
    daemons, cases = [any_torch.daemon, new_daemon()], ("collective", "in_step", "constant")

    def job(meeting):
        def rank(number):
            place = {"RANK": number, "MEETING": tmp_path / meeting, "GLOO_SOCKET_IFNAME": "lo"}
            return any_torch.run(daemons[number].serve, *cases, **place)

        with ThreadPoolExecutor() as threads:
            return list(threads.map(rank, (0, 1)))

    cold = job("first")
    daemons[1].stop()
    for file in daemons[1].entry_files():
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    daemons[1].start()
    uneven = job("second")
    assert [results for results, _ in uneven] == [results for results, _ in cold]
    (_, warm), (_, damaged) = uneven
    assert warm["constant"] == (0, 0) and warm["collective"][1] == 0
    assert damaged == cold[1][1] and warm["in_step"] == damaged["in_step"] == (1, 2)
    assert "waits for the others" in causes(daemons[0])


def test_kernel_for_the_cpu(daemon, torch, tmp_path):
    """The graph comes from this adapter, and its library from that of the host compiler."""
    home, summary = tmp_path / "home", tmp_path / "summary"

    def container(*command, **variables):
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        variables |= {"HOME": home, "TMPDIR": home, "CXX": "g++"}
        return daemon.cli("run", "--summary-file", summary, "--", *command, **variables)

    assert torch.run(container, "kernel") == ({"kernel": [64, 7]}, {"kernel": (2, 2)})
    assert torch.run(container, "kernel") == ({"kernel": [64, 7]}, {"kernel": (0, 0)})
    own = json.loads(summary.read_text())["by_compiler"]["nvcc"]
    assert own["hits"] and not (own["compiles"] or own["passed_through"])


def test_stalled_process_and_unloadable_entry_harm_nobody(daemon, any_torch, tmp_path):
    pid = write(tmp_path / "pid", "")
    with ThreadPoolExecutor() as threads:
        stalled = threads.submit(any_torch.served, "stalled", STALL=pid, status=-signal.SIGKILL)
        wait_until(lambda: stalled.done() or pid.read_text())
        try:
            first, compiled = any_torch.served("constant", "spoiled")
            assert compiled["constant"] == (1, 1) and not stalled.done()
        finally:
            os.kill(int(pid.read_text()), signal.SIGKILL)
        stalled.result()
    for operator in (1, 1), (0, 0):
        results, compiled = any_torch.served("constant", "operator")
        assert results == {"constant": first["constant"], "operator": first["spoiled"]}
        assert compiled == {"constant": (0, 0), "operator": operator}
    assert "a graph is compiled again: UnpicklingError" in causes(daemon)


def test_only_holders_of_the_secret_share_pickles(new_daemon, torch, tmp_path):
    def on_node(secret):
        store = f"file://{tmp_path}/store"
        node = new_daemon(COMPILED_REMOTE_URL=store, COMPILED_REMOTE_SECRET=secret)
        _, compiled = torch.run(node.serve, "training")
        return compiled["training"], node.counted("remote_rejected") > 0

    assert on_node("ours") == ((1, 2), False)
    assert on_node("ours") == ((0, 0), False)
    assert on_node("theirs") == ((1, 2), True)


EXTENSION = """
int aoti_torch_library_init_impl(const char *, const char *, const char *, unsigned, void **);
int aoti_torch_library_impl(void *, const char *, void (*)(void));
static void kernel(void) {}
int start(void) {
  void *library;
  aoti_torch_library_init_impl(NAMESPACE, "CPU", "/src/extension.c", 1, &library);
  return aoti_torch_library_impl(library, "tanh", kernel);
}
"""


def test_extension_matters_only_if_it_replaces_a_kernel(daemon, any_torch, tmp_path):
    source, libraries = write(tmp_path / "extension.c", EXTENSION), {}
    library = next(any_torch.prefix.glob("lib/python*/site-packages/torch/lib/libtorch_cpu.so"))
    for name, namespace in ("EXTENSION", "own"), ("EXTENSION_CHANGED", "aten"):
        libraries[name] = tmp_path / f"{namespace}.so"
        command = "cc", "-shared", "-fPIC", f'-DNAMESPACE="{namespace}"', "-o", libraries[name]
        daemon.run([*command, source, library])
    results, compiled = any_torch.served("extension", "extension", "extension+", **libraries)
    assert compiled == {"extension": (0, 0), "extension+": (1, 1)}
    assert results["extension"] == results["extension+"]
    assert "/src/extension.c has registered a kernel for aten::tanh" in causes(daemon)


def test_graphs_kernels_and_configs_for_a_stand_in_gpu(daemon, any_torch, tmp_path):
    """The counts are those of lowered graphs, and of kernels that the main process assembled."""
    given = {"program": "inductor_kernels.py", "PYTHONPATH": any_torch.prefix / "triton"}
    cold = {"first_gpu": (1, 1), "second_gpu": (1, 0), "constant": (1, 1), "attention": (1, 1)}
    cold |= {"first_lookup": (1, 1), "second_lookup": (1, 1), "tuned": (1, 2)}
    first, compiled = any_torch.served(*cold, **given)
    assert compiled == cold and len(first["tuned"]) == 2
    assert first["first_gpu"] == first["second_gpu"] != first["constant"]

    warm = dict.fromkeys(("second_gpu", "attention", "tuned", "tuned_in_worker"), (0, 0))
    warm |= {"other_bias": (1, 1), "other_model": (1, 0), "switched_off": (1, 0), "kept": (0, 0)}
    given["TORCHINDUCTOR_CACHE_DIR"] = given["TRITON_CACHE_DIR"] = tmp_path / "kept"
    second, compiled = any_torch.served(*warm, **given)
    assert compiled == warm and second["second_gpu"] == first["second_gpu"]
    assert first["attention"] == second["attention"] != second["other_bias"]
    assert second["tuned"] == second["tuned_in_worker"] == first["tuned"][-1:]
    assert second["other_model"] == second["switched_off"] == first["tuned"]
    # The worker's case switches the cache of graphs off.
    assert daemon.counted("passed_through", "pass_reasons.inductor-uncacheable") == (1, 1)

    # The pickles that we leave in the local cache load in a process that has no adapter.
    # That one seeks the best config in the folder of the graph's maker, and so tunes again.
    assert any_torch.direct("kept", **given) == ({"kept": first["tuned"]}, {"kept": (0, 0)})


def test_unknown_pytorch_is_left_alone(daemon, tmp_path):
    write(tmp_path / "site/torch/__init__.py", "__version__ = '2.17.0+cu130'")
    write(tmp_path / "site/torch/_inductor/codecache.py", "")
    code = "import sys; sys.path.insert(0, 'site'); import torch._inductor.codecache"
    daemon.serve(sys.executable, "-c", code, cwd=tmp_path)
    assert "PyTorch 2.17.0+cu130 is left alone; 2.10 to 2.16 are served" in causes(daemon)
