from aios_ray import folders


def test_variables_may_name_the_home_folder(tmp_path, monkeypatch):
    for name, value in {"HOME": str(tmp_path), "AIOS_SCRATCH": "~/a", "AIOS_STORAGE": "~/b"}.items():
        monkeypatch.setenv(name, value)
    assert (folders.scratch("logs"), folders.default_storage()) == (tmp_path / "a/logs", str(tmp_path / "b"))
