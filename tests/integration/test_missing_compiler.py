from tests.support.runs import run_cli


def test_train_without_cpp_compiler_warns_and_finishes(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    overrides = ["runner=local", "steps=3000", "learner.compile_after=2", "learner.device=cpu"]
    result = run_cli("train", "cartpole/apex", *overrides, "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    output = " ".join(result.stdout.split())
    assert "compilation failed, so training continues without it" in output
    assert "finished" in output
