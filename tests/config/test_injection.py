"""Names and paths stay names and paths."""

import pytest

import pipeline
from pipeline.commands.scaffold import new_op
from tests.harness import cli, noise, one_op

NAMES = ["../up", "/tmp/x", "..", "a/b", "-o", "a b", "a\n", "a;b", "a\0", '"', "<b>", "$(", "`x`", "a" * 201]


@pytest.mark.parametrize("key", ["name", "ops.0.name", "ops.0.outputs", "builder.architectures", "backend"])
def test_only_a_plain_word_is_taken(tmp_path, key):
    config = one_op("gelu", [noise((2,))]).write(tmp_path)
    for name in NAMES:
        with pytest.raises(pipeline.ConfigError, match=f"--set: {key}"):
            pipeline.validate(config, {key: name})


def test_a_files_name_cannot_lead_out_of_the_build_folder(tmp_path):
    one_op("gelu", [noise((2,))]).write(tmp_path, backend="cuda").rename(tmp_path / "...yaml")
    done = cli("build", "...yaml", cwd=tmp_path)
    assert done.returncode == 2 and [path.name for path in tmp_path.iterdir()] == ["...yaml"]


def test_odd_paths_and_text_reach_neither_a_shell_nor_the_source(tmp_path):
    folder = tmp_path / "café noir; touch ran `touch ran` -DX=1 \"'"
    config, source, _ = new_op("scale", folder)
    source.rename(folder / "-o ran #.cu")
    text = '"};\n#error reached\n//'
    overrides = {"custom_ops.scale.source": folder / "-o ran #.cu", "custom_ops.scale.attrs.note": "string"}
    bundle = pipeline.build(
        config, overrides | {"ops.y.attrs.note": text, "backend": "cuda"}, folder / "out", check=False
    )
    bundle.check()
    assert bundle.manifest.plugins and not list(tmp_path.rglob("ran"))
