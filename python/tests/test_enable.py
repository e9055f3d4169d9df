"""`weightpack.enable()` and `weightpack run`. They last as long as their process, so each test starts one."""

import os
import signal
import subprocess
import sys

import pytest

from support import HERE, run_python


@pytest.fixture
def run(tmp_path):
    def run(*program, **environment):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | environment
        command = [sys.executable, "-m", "weightpack", "run", "--", *program]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    return run


def test_libraries_open_packed_models_through_their_own_calls(run):
    done = run(sys.executable, "-m", "pytest", "-q", HERE / "enabled.py", HERE / "enabled_changes.py")
    print(done.stdout)
    assert done.returncode == 0, done.stderr


def test_enabling_after_the_imports_and_twice(path, saved):
    program = """
        import builtins, sys
        from os import listdir
        from safetensors import safe_open
        before = builtins.open, list(sys.meta_path)
        import weightpack
        assert (builtins.open, sys.meta_path) == before and builtins.open is before[0]
        weightpack.enable()
        once = builtins.open, list(sys.meta_path), safe_open
        weightpack.enable()
        assert builtins.open is once[0] and (sys.meta_path, safe_open) == once[1:]
        assert listdir(sys.argv[2]) == ["model.safetensors"]
        assert not {"torch", "transformers", "huggingface_hub"} & sys.modules.keys()
        print(safe_open(sys.argv[1], "np").get_tensor("bias").tolist())
    """
    assert run_python(program, path.with_suffix(""), path.parent).strip() == str(saved["bias"].tolist())


@pytest.mark.parametrize(
    "order", ["weightpack.enable(); import safetensors", "import safetensors; weightpack.enable()"]
)
def test_a_library_that_cannot_be_served_says_so(order, tmp_path):
    (tmp_path / "safetensors.py").write_text("__version__ = '99.0'")
    program = f"""
        import sys, weightpack
        sys.path.insert(0, sys.argv[1])
        try:
            {order}
        except weightpack.WeightpackError as error:
            print(error)
    """
    assert "cannot serve safetensors 99.0" in run_python(program, tmp_path)


@pytest.mark.parametrize("order", ["hook(); import library", "import library; hook()"])
def test_two_hooks_of_one_function_both_run(order, tmp_path):
    (tmp_path / "library.py").write_text("def word(): return 'a'")
    program = f"""
        import sys
        from weightpack._integrations import hooks
        sys.path.insert(0, sys.argv[1])
        def hook():
            hooks.install({{"library": {{"word": lambda real: lambda: real() + "b"}}}})
            hooks.install({{"library": {{"word": lambda real: lambda: real() + "c"}}}})
        {order}
        print(library.word())
    """
    assert run_python(program, tmp_path).strip() == "abc"


def test_children_are_served_and_another_sitecustomize_still_runs(run, path, saved, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    child = (
        f"import os, sitecustomize; print(os.path.isfile({str(path.with_suffix(''))!r}), sitecustomize.MARK)"
    )
    inherited = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = run("sh", "-c", '"$0" -c "$1"; exit 7', sys.executable, child, PYTHONPATH=inherited)
    assert (done.returncode, done.stdout, done.stderr) == (7, "True theirs\n", "")


def test_the_program_takes_the_commands_place(run):
    assert run("sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM
    absent = run("no-such-program", "--help")
    assert (absent.returncode, "no-such-program" in absent.stderr) == (127, True)
